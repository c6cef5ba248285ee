"""Qwen3.5, whose linear layers keep a state for each request beside the KV cache."""

import pytest

from tests.server.conversations import Conversations
from tests.server.gpu_modes import LINEAR, MIXING
from tests.server.launching import AS_ON_A_GPU


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_states_survive_mixed_steps_retraction_and_the_cache(servers, judges, family):
    server = servers(*LINEAR, family=family, env=AS_ON_A_GPU | MIXING)
    replies = Conversations(server, judges(family)).check_second_turns(seed=1)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    mixed = server.counters()["mixed"]
    assert mixed["enabled"] and mixed["eager_steps"] >= len(replies), mixed
