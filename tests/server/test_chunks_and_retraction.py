"""Chunked prefill, mixed chunks and forced retraction, on both SGLang versions."""

import pytest

from bench.harness.judge import generated
from bench.harness.prompts import Image, Prompt
from sglang_mm_resident._switches import RUN_STEPS
from tests.server import client, metrics
from tests.server.launching import AS_ON_A_GPU, OLDEST, TWO_RANKS
from tests.versions import NEWEST_VERSION, OLDEST_VERSION
from tests.warm_start import COLD

CHUNKS = ("--chunked-prefill-size", "32", "--enable-metrics")
# Longer runs would end a reply before its retraction.
STEPS = AS_ON_A_GPU | {RUN_STEPS.variable: "2"}
RETRACT = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "5"}
# The soak test has overlap and chunks on the newest.
SETUPS = {
    NEWEST_VERSION: (("--disable-overlap-schedule", "--tp", "2"), TWO_RANKS | STEPS | COLD),
    OLDEST_VERSION: (
        ("--enable-streaming-session", "--tokenizer-worker-num", "2", "--enable-mixed-chunk"),
        OLDEST,
    ),
}


class Modes:
    @pytest.fixture
    def server(self, servers):
        flags, env = SETUPS[self.version]
        running = servers(*CHUNKS, *flags, env=env | RETRACT)
        assert running.info()["version"] == self.version
        yield running
        client.assert_nothing_left_to_stock(running)

    def test_image_across_a_chunk_boundary(self, server, judge):
        before = server.counters()
        reply = client.check(server, judge, Prompt("x" * 19, Image(112, 112, 21), "abc"))
        after = server.counters()
        assert reply["meta_info"]["prompt_tokens"] == 40
        assert after["steps_by_mode"]["extend"] - before["steps_by_mode"]["extend"] == 2
        assert after["deltas_uploaded"] - before["deltas_uploaded"] == 1

    def test_repeated_retraction(self, server, judge):
        replies = client.check_together(server, judge, new_tokens=48)
        retractions = [
            reply["meta_info"]["num_retractions"]
            for prompt, reply in zip(client.MIXED, replies, strict=True)
            if prompt.images
        ]
        assert max(retractions) >= 2

    def test_metrics_count_the_work_once(self, server, judge):
        client.check_together(server, judge)
        assert [labels["tp_rank"] for labels in metrics.check(server)] == ["0"]


class TestNewestWithoutOverlap(Modes):
    version = NEWEST_VERSION

    def test_tensor_parallel(self, server, judge):
        client.check_together(server, judge)
        assert client.pools(server) == server.info()["tp_size"] == 2
        media = server.counters()["media"]
        assert media["ahead"]["tokens"] == media["encoded_tokens"] > 0
        counters = server.counters()
        assert counters["mixed"]["eager_steps"] == counters["steps_by_mode"]["mixed"] >= 2
        assert counters["runs"]["steps"] > counters["runs"]["visits"]


class TestOldest(Modes):
    version = OLDEST_VERSION

    @pytest.mark.parametrize("streaming", [False, True])
    def test_session(self, server, judge, streaming):
        client.check_session(server, judge, streaming)

    def test_stocks_mixed_chunks(self, server, judge):
        """SGLang mixes no request that wants log-probs, so a second turn reads the first's KV."""
        session = server.post("/open_session", {"capacity_of_str_len": 4096}).json()
        before = server.counters()["steps_by_mode"].get("mixed", 0)
        replies = client.check_together(
            server, judge, return_logprob=False, session_params={"id": session}
        )
        assert server.counters()["steps_by_mode"]["mixed"] >= before + 2
        for prompt, first in zip(client.MIXED, replies, strict=True):
            branch = {"id": session, "rid": first["meta_info"]["id"]}
            second = client.generate(server, Prompt("?"), 2, session_params=branch)
            history = [judge.encode(prompt), first["output_ids"], judge.encode(Prompt("?"))]
            assert second["meta_info"]["cached_tokens"] >= second["meta_info"]["prompt_tokens"] - 2
            assert judge.verdict(history, *generated(second)).right
        server.post("/close_session", {"session_id": session})
