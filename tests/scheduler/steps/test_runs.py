"""Runs in the real scheduler, against its single steps and against Transformers."""

import random
from unittest import mock

import pytest
import torch

from sglang_mm_resident._engine import clock
from sglang_mm_resident._engine.sharing import Rule
from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.steps import decoders
from sglang_mm_resident.kernels import _advance, _sample
from tests.scheduler.formula import Grid
from tests.scheduler.steps import cpu_graphs
from tests.scheduler.steps.test_shared import PAGE, ask, assert_right, evict_all, judge, text

__all__ = ["judge"]
K = clock.STEPS_ON_CPU


@pytest.fixture
def rig(started, monkeypatch):
    started.reset("torch", runs=True)
    evict_all(started)
    monkeypatch.setattr(started.ours.clock, "steps", lambda *_: K)
    for kernel in (_advance, _sample):  # slow to interpret
        monkeypatch.setattr(kernel, "uses_triton", lambda tensor: tensor.is_cuda)
    with torch.no_grad():
        yield started
        started.clear()


@pytest.fixture(params=["forwarded", "replayed"])
def either(rig, request, monkeypatch):
    chosen, choose = set(), decoders.choose

    def spy(*args):
        chosen.add(type(decoder := choose(*args)))
        return decoder

    monkeypatch.setattr(decoders, "choose", spy)
    if request.param == "forwarded":
        monkeypatch.setattr(decoders, "Replayed", decoders.Forwarded)
    else:
        cpu_graphs.install(rig, monkeypatch, [2, 12])
    yield rig
    rig.clear()
    assert {kind.__name__.lower() for kind in chosen} == {request.param}


def reply(req):
    kept = len(req.output_ids_through_stop)
    found = req.logprob
    lists = found.output_top_logprobs_idx, found.output_token_ids_logprobs_idx
    numbers = found.output_token_logprobs_val, found.output_token_ids_logprobs_val
    exact = list(req.output_ids), kept, req.finished_reason.to_json(), lists
    return exact, [torch.tensor(each or []) for each in numbers]


def both_ways(rig, submit):
    """The requests as served in runs, once they are shown to equal those of single steps."""
    served = []
    for runs in (False, True):
        rig.reset("torch", runs)
        evict_all(rig)
        served.append(submit())
        rig.drain()
        assert (status.counts["runs.steps"] > status.counts["runs.visits"]) == runs
    tolerance = 1e-4 if rig.runner.dtype == torch.float32 else 0.1
    for single, run in zip(*served, strict=True):
        assert reply(run)[0] == reply(single)[0]
        torch.testing.assert_close(reply(run)[1], reply(single)[1], atol=tolerance, rtol=0)
    return served[1]


def test_a_visit_takes_several_steps_and_none_past_the_length(rig, judge):
    req = rig.admit(9, new_tokens=2 * K + 3)
    rig.drain()
    assert (status.counts["runs.visits"], status.counts["runs.steps"]) == (3, 2 * K + 3)
    assert status.counts["steps_by_mode.decode"] == 2 * K + 2
    assert_right(judge, [req])


def test_rows_of_any_length_follow_their_images_positions(either):
    def submit():
        lives = enumerate((1, 2, K, K + 1, 3 * K))
        return [
            either.admit(3, Grid(1, 3, 2 + i), new_tokens=n, tokens=text(i, 9 + 3 * i))
            for i, n in lives
        ]

    both_ways(either, submit)


SAMPLED = {"temperature": 1.5, "sampling_seed": 3}


@pytest.mark.parametrize(
    "sampling",
    [
        SAMPLED | {"top_k": 20, "top_p": 0.9},
        {"presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 1.3},
        SAMPLED | {"ignore_eos": False, "stop_token_ids": range(128), "min_new_tokens": K + 3},
        {"logit_bias": {"65": 3.0}},
        {"temperature": 0.1, "top_k": 1, "repetition_penalty": 1.05},
    ],
    ids=["seed", "penalties", "min_new_tokens", "bias", "cool and greedy"],
)
def test_sampling_and_logprobs_are_those_of_single_steps(either, sampling):
    def submit():
        asked = [{}, {"top_logprobs_num": 3}, {"token_ids_logprob": [5, 7]}]
        return [
            either.admit(
                40, new_tokens=19 + i, tokens=text(i, 40), sampling=sampling, **logprobs, **more
            )
            for i, more in enumerate(asked)
            for logprobs in [{"return_logprob": i > 0}]
        ]

    both_ways(either, submit)


def test_penalties_reach_only_the_rows_that_ask(either):
    def submit():
        asked = [{}, {"presence_penalty": 2}, {}, {"repetition_penalty": 1.9}]
        return [
            either.admit(
                9, new_tokens=20 + i, tokens=text(0, 9), sampling=each, return_logprob=True
            )
            for i, each in enumerate(asked)
        ]

    plain, present, also_plain, repeated = (r.output_ids[:20] for r in both_ways(either, submit))
    assert present != plain == also_plain != repeated


def test_a_run_ends_with_the_context(either, judge, monkeypatch):
    monkeypatch.setattr(either.scheduler, "max_req_len", 40)

    def submit():
        req = either.request(20, new_tokens=99, tokens=text(0, 20))
        either.scheduler.init_req_max_new_tokens(req)
        return [either.submit(req)]

    (req,) = both_ways(either, submit)
    assert req.kv.kv_committed_len < 40
    assert 2 * K < len(req.output_ids) <= 20
    assert_right(judge, [req])


def test_the_clock_hears_of_a_backlog_and_a_slow_host_gets_whole_steps(rig, monkeypatch):
    backlogs = []
    monkeypatch.setattr(rig.ours.clock, "steps", lambda *given: backlogs.append(given[-1]) or 2)
    rig.admit(5, new_tokens=30)
    rig.step()
    rig.admit(2 * rig.ours.pace.step_tokens, new_tokens=2)
    for _ in range(5):
        rig.step()
    assert backlogs[:2] == [False, True] and not backlogs[-1]
    assert rig.ours.pace.hurried


def spelling(rig, words, **sampling):
    """A grammar makes the random model write these words."""
    req = rig.request(
        5, new_tokens=sampling.pop("new_tokens", 40), tokens=text(0, 5), sampling=sampling
    )
    req.grammar = rig.scheduler.grammar_manager.grammar_backend.dispatch_regex(words)
    return rig.submit(req)


def test_the_earliest_stop_wins(either):
    token_c = either.scheduler.tokenizer.encode("c")
    stops = [
        {"stop": ["ef", "bc"]},
        {"stop": ["ef"], "stop_token_ids": token_c, "ignore_eos": False},
        {"stop": ["ef"], "new_tokens": 3},
        {"stop": ["ef"], "stop_regex": "c$"},
        {"stop": ["hij"]},  # across two runs
        {},  # the grammar ends it
    ]
    reqs = both_ways(either, lambda: [spelling(either, "abcdefghijkl", **each) for each in stops])
    assert [len(req.output_ids) for req in reqs] == [3, 3, 3, 3, 10, 13]


@pytest.mark.parametrize("length", range(K + 2))
def test_a_grammar_ends_where_it_would_through_retraction(rig, length):
    stream = rig.admit(5, new_tokens=60)
    rig.step()
    req = spelling(rig, "abcdefghijkl"[:length] + "xyz")
    rig.step()
    rig.retract_all()
    rig.drain()
    assert rig.scheduler.tokenizer.decode(req.output_ids[:-1]) == "abcdefghijkl"[:length] + "xyz"
    assert len(stream.output_ids) == 60


def test_nothing_past_a_stop_misleads_a_later_hit(either, judge):
    probe = either.admit(30, tokens=text(1, 30), new_tokens=3 * K)
    either.drain()
    evict_all(either)
    tokens = list(probe.output_ids)
    cut = next(i for i in range(K + 1, 2 * K - 2) if tokens[i] not in tokens[:i]) + 1
    sampling = {"ignore_eos": False, "stop_token_ids": [tokens[cut - 1]]}
    stopped = either.admit(30, tokens=text(1, 30), new_tokens=99, sampling=sampling)
    either.drain()
    assert list(stopped.output_ids) == tokens[:cut]
    whole = [*text(1, 30), *tokens]
    turns = [either.admit(len(ids), tokens=ids) for ids in (whole, [*whole[: 30 + cut], 1, 2])]
    either.drain()
    assert [req.cached_tokens for req in turns] == [30 + cut] * 2
    assert_right(judge, turns)


def test_any_schedule_gives_the_right_tokens_and_leaks_no_slot(either, judge):
    any_schedule(either, judge, random.Random(0))


def any_schedule(either, judge, draw):
    """SGLang checks its pools whenever it is idle."""
    reqs, aborted = [], set()
    for _ in range(70):
        live = [req for req in reqs if not req.finished()]
        (action,) = draw.choices(("admit", "turn", "retract", "abort", "step"), (6, 2, 2, 2, 9))
        if action == "admit":
            reqs.append(either.admit(draw.randint(1, 50), new_tokens=draw.randint(1, 4 * K)))
        elif action == "turn" and reqs:
            ids = [*(last := draw.choice(reqs)).origin_input_ids, *last.output_ids, 7]
            reqs.append(either.admit(len(ids), tokens=ids, new_tokens=K))
        elif action == "retract":
            either.retract_all()
        elif action == "abort" and live:
            aborted.add(victim := draw.choice(live))
            either.abort(victim)
        else:
            either.step()
    either.drain()
    assert any(req.output_ids for req in aborted) and any(req.retraction_count for req in reqs)
    whole = [req for req in reqs if req not in aborted]
    assert all(len(req.output_ids) == req.sampling_params.max_new_tokens for req in whole)
    assert_right(judge, [req for req in reqs if req.output_ids])


def test_a_full_cache_takes_single_steps_and_then_retracts(rig, judge):
    allocator = rig.scheduler.token_to_kv_pool_allocator
    reqs = [rig.admit(10, new_tokens=5 * K) for _ in range(3)]
    rig.step()
    held = allocator.alloc(allocator.available_size() - 5 * K)
    while not any(req.finished() for req in reqs):
        rig.step()
    allocator.free(held)
    rig.drain()
    assert status.counts["runs.stock_reasons.memory"] and any(r.retraction_count for r in reqs)
    assert_right(judge, reqs)


def test_runs_read_a_shared_prefix_once(either, judge, monkeypatch):
    monkeypatch.setattr(either.scheduler, "chunked_prefill_size", 2048)
    monkeypatch.setattr(either.ours.groups, "rule", Rule(0, 0))
    reqs = [ask(either, PAGE, seed, new_tokens=4 * K + seed) for seed in range(3)]
    either.drain()
    assert status.counts["shared.decode.steps"] > status.counts["runs.visits"]
    assert_right(judge, reqs)


def test_unseeded_sampling_stays_within_top_k(rig, monkeypatch):
    kernel = mock.Mock(wraps=_sample.draw_tokens)
    monkeypatch.setattr(_sample, "draw_tokens", kernel)
    sampling = {"temperature": 5, "top_k": 3}
    req = rig.admit(5, new_tokens=60, sampling=sampling, return_logprob=True, top_logprobs_num=4)
    rig.drain()
    ranked = zip(req.logprob.output_top_logprobs_idx, req.output_ids, strict=True)
    assert {likeliest.index(token) for likeliest, token in ranked} == {0, 1, 2}
    assert kernel.call_count == 60


def test_what_cannot_run_takes_single_steps_and_is_counted(rig):
    rig.admit(5, new_tokens=3, token_type_ids=[0] * 5)
    rig.drain()
    counts = [status.counts[f"runs.{name}"] for name in ("visits", "stock_reasons.token_type_ids")]
    assert counts == [status.counts["runs.steps"]] * 2 == [3, 3]


def test_unstreamed_output_is_still_sent_every_fifty_tokens(rig):
    req, sent = rig.admit(5, new_tokens=110), set()
    while rig.step():
        sent.add(req.send_token_offset)
    assert sent == {0, 56, 104} and not req.stream
