"""Two ranks of each kind, on SGLang's own engine. Tensor parallelism is in the chunk tests."""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from bench.harness.prompts import Image, Prompt
from sglang_mm_resident._switches import MIXED, PLUGIN, ROTARY, TOWER
from tests.server import client, metrics
from tests.server.launching import SGLANG_SERVE, TORCH, TRITON, TWO_RANKS

MISSPELT = "SGLANG_MM_RESIDENT_ROTERY"
NO_LOGPROBS = {"return_logprob": False}  # which would prevent mixing


def decode_steps(server):
    """Of each rank, in no particular order."""
    return [state["mm_resident"]["decode_steps"] for state in server.info()["internal_states"]]


def page(seed):
    return Image(112, 112, seed)


@contextlib.contextmanager
def placing(server):
    """Afterwards the result has the pages that were encoded, and how requests were placed."""

    def read():
        counters = server.counters()
        placed = {name: counters["replicas"][name] for name in ("hits", "spills", "misses")}
        return Counter(placed, pages=counters["media"]["encoded_tokens"] / 16)

    before, added = read(), {}
    yield added
    added.update(read() - before)


def ranks(replies):
    return [reply["meta_info"]["dp_rank"] for reply in replies]


class TestPipelineParallel:
    @pytest.fixture
    def server(self, servers):
        # input_embeds needs the radix cache off.
        flags = ("--pp-size", "2", "--disable-radix-cache", "--enable-metrics")
        return servers(*flags, env=TORCH | TWO_RANKS)

    def test_mixed_batch(self, server, judge):
        client.check_together(server, judge)
        assert client.pools(server) == server.info()["pp_size"] == 2
        assert len(metrics.check(server)) == 1
        assert server.counters()["media"]["ahead"]["reason"].endswith("run different steps")

    def test_input_embeds_are_refused_since_the_model_would_ignore_them(self, server, judge):
        embeds = judge.model.get_input_embeddings().weight[[65, 66]].tolist()
        reply = server.post("/generate", {"input_embeds": embeds})
        assert reply.status_code == 400 and "cannot use input_embeds" in reply.text


class TestDataParallel:
    """Started by `sglang serve`."""

    @pytest.fixture
    def server(self, servers):
        env = TORCH | TWO_RANKS | {PLUGIN.variable: "yes", ROTARY.variable: "0", MISSPELT: "1"}
        env |= {TOWER.variable: "0", MIXED.variable: "1"}
        flags = ("--dp", "2", "--tokenizer-worker-num", "2", "--enable-metrics")
        return servers(*flags, env=env, launcher=SGLANG_SERVE)

    def test_counters_add_up_over_the_ranks(self, server, judge):
        for rank in (0, 1):
            client.check_together(server, judge, routed_dp_rank=rank)
            # Alone, since a step that takes a prompt along is not counted as a decode step.
            client.check(server, judge, client.TEXT, 12, routed_dp_rank=rank)
        steps = decode_steps(server)
        assert len(steps) == 2 and min(steps) > 10
        assert server.counters()["decode_steps"] == sum(steps)
        assert sorted(labels["dp_rank"] for labels in metrics.check(server)) == ["0", "1"]

    def test_the_switches_in_force_are_told_once(self, server):
        switches = server.counters()["switches"]
        assert switches[PLUGIN.variable] and not switches[ROTARY.variable]
        log = server.log()
        assert (
            log.count(f"{MISSPELT} is not a switch, and is ignored. Is it {ROTARY.variable}?") == 1
        )
        assert log.count("positions on, rotary off") == 1
        states = {
            (sample.labels["feature"], sample.value)
            for sample in metrics.samples(server)
            if sample.name == "sglang:mm_resident_enabled"
        }
        assert states >= {("positions", 1), ("rotary", 0)}

    def test_every_tokenizer_worker_reports_us(self, server):
        assert server.info()["tokenizer_worker_num"] == 2
        assert all(server.counters()["active"] for _ in range(8))

    def test_counts_add_up_over_the_tokenizer_workers(self, server, judge):
        def decoded_and_refused():
            counters = server.counters()
            refused = counters.get("requests", {}).get("refused", {})
            return counters["media"].get("decoded", 0), sum(refused.values())

        decoded, refused = decoded_and_refused()
        client.check_together(server, judge, [Prompt(Image(56, 56, 900 + n)) for n in range(12)])
        with ThreadPoolExecutor(12) as threads:
            replies = threads.map(lambda _: server.post("/generate", {"text": ""}), range(12))
            assert [reply.status_code for reply in replies] == [400] * 12
        assert {decoded_and_refused() for _ in range(8)} == {(decoded + 12, refused + 12)}
        metrics.check(server)

    @pytest.mark.parametrize("at_once", [False, True])
    def test_twelve_pages_are_encoded_once_each(self, server, judge, at_once):
        replies = []
        with placing(server) as added:
            for seed in range(1000 + 12 * at_once, 1012 + 12 * at_once):
                prompts = [Prompt(page(seed), text) for text in ("Who?", "What?", "When?")]
                if at_once:
                    replies += client.judge_together(server, judge, prompts, 2)
                else:
                    replies += [client.generate(server, prompt, 1) for prompt in prompts]
        assert added == {"pages": 12, "misses": 12, "hits": 24}
        assert min(map(ranks(replies).count, (0, 1))) >= 36 / 5
        metrics.check(server)

    def test_a_logo_decides_nothing(self, server):
        prompts = [Prompt(Image(56, 56, 1100), page(1101 + n), "?") for n in range(12)]
        went = ranks(client.generate(server, prompt, 1) for prompt in prompts)
        assert min(map(went.count, (0, 1))) >= 4

    def test_samples_and_later_turns_stay_with_their_page(self, server):
        first = (page(1200), "What?")
        with placing(server) as added:
            replies = client.generate(server, Prompt(*first), 2, sampling={"n": 8})
            replies.append(client.generate(server, Prompt(*first, page(1201), "And?"), 1))
        assert added["pages"] == 2 and len(set(ranks(replies))) == 1

    def test_a_popular_page_uses_both_ranks(self, server):
        with placing(server) as added:
            replies = client.generate(server, Prompt(page(1300), "?"), 32, sampling={"n": 48})
        assert added["pages"] == 2 and added["spills"] == 1 and set(ranks(replies)) == {0, 1}

    def test_a_named_rank_wins_and_is_remembered(self, server):
        def went(seed, **body):
            return client.generate(server, Prompt(page(seed), "?"), 1, **body)["meta_info"][
                "dp_rank"
            ]

        other = 1 - went(1400)
        assert went(1400, routed_dp_rank=other) == went(1401, routed_dp_rank=other) == other
        assert went(1401) == went(1401) == other

    def test_tenants_are_strangers_and_a_flush_is_a_fresh_start(self, server):
        prompt = Prompt("A long text. " * 30)
        with placing(server) as added:
            for tenant in ({}, {"cache_salt": "a"}, {"extra_key": "a"}, {"cache_salt": "a"}):
                client.generate(server, prompt, 1, **tenant)
            assert server.post("/flush_cache?timeout=30").ok
            client.generate(server, prompt, 1)
        assert added == {"misses": 4, "hits": 1}

    def test_a_rank_reports_its_stream_during_mixed_steps(self, server):
        def running():
            loads = requests.get(server.url + "/v1/loads", timeout=60).json()["loads"]
            return sum(load["num_running_reqs"] for load in loads)

        text = Prompt("A long prompt. " * 200)
        with client.another_stream(server), ThreadPoolExecutor(2) as threads:
            assert any(running() for _ in range(5000))
            mixed = server.counters()["mixed"]["eager_steps"]
            prompts = [
                threads.submit(client.generate, server, text, 1, routed_dp_rank=rank, **NO_LOGPROBS)
                for rank in (0, 1)
            ]
            while not all(prompt.done() for prompt in prompts):
                assert running() >= 1
            assert server.counters()["mixed"]["eager_steps"] > mixed

    def test_a_session_stays_on_its_rank(self, server, judge):
        client.check_session(server, judge, streaming=False)

    def test_rotation_off_keeps_the_pool(self, server, judge):
        client.check(server, judge, client.ONE_IMAGE)
        client.assert_nothing_left_to_stock(server)
        rotary = server.counters()["rotary"]
        assert not rotary["enabled"] and rotary["kernel_calls"] == 0


def test_dp_attention_with_an_idle_rank(servers, judges):
    """On Qwen3-VL: SGLang's Qwen2 layers have no DP attention."""
    flags, judge = ("--tp", "2", "--attn-dp-size", "2", "--enable-metrics"), judges("qwen3-vl")
    server = servers(*flags, family="qwen3-vl", env=TRITON | TWO_RANKS)  # it gathers in Triton
    before = decode_steps(server)
    client.check_together(server, judge, routed_dp_rank=1)
    idle, busy = sorted(decode_steps(server))
    assert idle in before and busy > max(before)
    client.check_together(server, judge)
    assert server.counters()["replicas"]["hits"] > 0
    assert len(metrics.check(server)) == 2
