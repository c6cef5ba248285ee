"""Qwen3.5 with pages: the linear states that mixed steps and runs cache, judged by Transformers."""

import random

import pytest
import torch

from sglang_mm_resident._srt import status
from sglang_mm_resident.kernels import _backend
from tests.scheduler.steps.test_shared import judge, text

__all__ = ["judge"]


@pytest.fixture
def rig(started, monkeypatch):
    started.reset("torch", runs=True)
    assert started.scheduler.flush_cache()
    monkeypatch.setattr(_backend, "INTERPRETING", False)  # the twins are far quicker
    with torch.no_grad():
        yield started


def ask(rig, tokens, new_tokens=2, **options):
    return rig.admit(len(tokens), tokens=list(tokens), new_tokens=new_tokens, **options)


def cached_for(rig, judge, tokens):
    """How many of them the cache held, once log-probs show that what it held was right."""
    req = ask(rig, tokens, return_logprob=True)
    while not req.finished():
        rig.step()
    found = judge.verdict(
        [list(tokens)], list(req.output_ids), req.logprob.output_token_logprobs_val
    )
    assert found.right, (req.cached_tokens, found)
    return req.cached_tokens


@pytest.mark.parametrize("streams", [1, 3])
def test_a_prompt_cut_beside_streams_is_cached_under_its_true_length(rig, judge, streams):
    rig.until_cached([ask(rig, text(seed, 5), 400) for seed in range(streams)])
    prompt = text("prompt", 700)
    rig.until_cached([ask(rig, prompt)])
    assert status.counts["mixed.eager_steps"] + status.counts["mixed.replayed_steps"] > 3
    assert all(cached_for(rig, judge, [*prompt, *more]) > 600 for more in ([], [7]))


@pytest.mark.parametrize("length", (120, 121, 124, 127, 128))
def test_a_run_saves_the_state_at_whichever_of_its_steps(rig, judge, length):
    """Then a second, in the other buffer."""
    reqs = [ask(rig, text(seed, length), new_tokens) for seed, new_tokens in enumerate((20, 90))]
    rig.drain()
    turns = ([*req.origin_input_ids, *req.output_ids, 7] for req in reqs)
    assert [cached_for(rig, judge, tokens) for tokens in turns] == [128, 192]


@pytest.mark.parametrize("stop_at", [125, 127, 128, 129])
def test_no_state_is_cached_past_a_stop(rig, judge, stop_at):
    for seed in range(9):
        probe = ask(rig, prompt := text(seed, 123), 12)
        rig.drain()
        *before, stop = probe.output_ids[: stop_at - 123]
        if stop not in before:
            break
    assert rig.scheduler.flush_cache()
    req = ask(rig, prompt, 99, sampling={"ignore_eos": False, "stop_token_ids": [stop]})
    rig.drain()
    assert req.seqlen == stop_at
    assert cached_for(rig, judge, [*prompt, *probe.output_ids]) == (128 if stop_at > 128 else 64)


def test_any_schedule_leaves_right_states(rig, judge):
    draw, reqs = random.Random(1), []
    for _ in range(60):
        live = [req for req in reqs if not req.finished()]
        (action,) = draw.choices(("admit", "retract", "abort", "step"), (4, 1, 1, 14))
        if action == "admit":
            reqs.append(ask(rig, text(draw.random(), draw.randint(30, 300)), draw.randint(1, 80)))
        elif action == "retract":
            rig.retract_all()
        elif action == "abort" and live:
            rig.abort(draw.choice(live))
        else:
            rig.step()
    rig.drain()
    turns = [[*req.origin_input_ids, *req.output_ids, 7] for req in reqs]
    held = [cached_for(rig, judge, tokens) for tokens in turns]
    assert any(n > len(req.origin_input_ids) for n, req in zip(held, reqs, strict=True))
