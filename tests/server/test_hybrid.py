"""Qwen3.5, whose linear layers keep a state for each request beside the KV cache."""

from tests.server.conversations import Conversations
from tests.server.gpu_modes import LINEAR, MIXING
from tests.server.launching import TORCH


def test_states_survive_mixed_steps_retraction_and_the_cache(servers, judges):
    server = servers(*LINEAR, family="qwen3.5", env=TORCH | MIXING)
    replies = Conversations(server, judges("qwen3.5")).check_second_turns(seed=1)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    mixed = server.counters()["mixed"]
    assert mixed["enabled"] and mixed["eager_steps"] >= len(replies), mixed
