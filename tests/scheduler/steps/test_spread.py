"""Prompts that are spread over a run, against single steps and against Transformers."""

import random

import pytest
import torch

from sglang_mm_resident._engine.pace import Pace
from sglang_mm_resident._engine.sharing import Rule
from sglang_mm_resident._srt import status
from tests.scheduler.formula import Grid, prompt_positions
from tests.scheduler.steps import cpu_graphs
from tests.scheduler.steps.test_runs import SAMPLED, any_schedule, both_ways, rig, spelling
from tests.scheduler.steps.test_shared import PAGE, ask, assert_right, judge, text

__all__ = ["judge", "rig"]
STEP, STEPS = 10, 3


@pytest.fixture(params=["eager", "graphs"])
def spread(rig, request, monkeypatch):
    monkeypatch.setattr(rig.ours, "pace", Pace(32, 32, small_step=STEP))
    monkeypatch.setattr(rig.ours.clock, "small_steps", lambda: STEPS)
    monkeypatch.setattr(rig.ours.clock, "steps", lambda *_: 1)
    if request.param == "graphs":
        cpu_graphs.install(rig, monkeypatch, [2, 12], [8, 16, 32], 12)
    else:
        monkeypatch.setattr(rig.runner, "prefill_cuda_graph_runner", None)
    yield rig
    assert status.counts["mixed.spread_steps"]
    assert bool(status.counts["mixed.replayed_steps"]) == (request.param == "graphs")
    rig.clear()


def beside(rig, streams, prompts):
    """Requests by their options: the first kind decode when the second arrive."""

    def admit(seed, *parts, **options):
        size = len(prompt_positions(parts))
        return rig.admit(*parts, tokens=text(seed, size), **options)

    reqs = [admit(i, 2, Grid(1, 2, 1 + i), **each) for i, each in enumerate(streams)]
    rig.step()
    return reqs + [admit(9 + i, *parts, **each) for i, (parts, each) in enumerate(prompts)]


def test_a_visit_takes_its_prompt_in_pieces_each_with_a_decode_step(spread, judge):
    streams = [spread.admit(5, new_tokens=30) for _ in range(2)]
    spread.step()
    status.counts.clear()
    reqs = [spread.admit(9), spread.admit(41)]
    assert [spread.step().extend_lens for _ in range(3)] == [
        [9, 15, 1, 1],
        [21, 1, 1, 1],
        [5, 1, 1],
    ]
    assert (status.counts["mixed.spread_steps"], status.counts["runs.steps"]) == (6, 7)
    assert [len(req.output_ids) for req in (*streams, *reqs)] == [7, 7, 4, 0]
    spread.drain()
    assert_right(judge, streams + reqs)


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        SAMPLED | {"top_k": 20},
        {"presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 1.3},
    ],
    ids=["greedy", "seed", "penalties"],
)
def test_replies_are_those_of_single_steps(spread, sampling):
    asked = {"sampling": sampling, "return_logprob": True, "top_logprobs_num": 2}
    streams = [asked | {"new_tokens": n} for n in (2, 3, 5, 14)]
    prompts = [((3, Grid(1, 4, 5), 2), asked), ((2,), {}), ((30,), asked)]
    both_ways(spread, lambda: beside(spread, streams, prompts))


def test_a_graph_reads_no_row_that_an_earlier_step_left(spread):
    """Its tiles would lie beyond the step's tokens."""
    spread.decoding((3,), (4,), (5,))  # padded to 12 rows
    spread.admit(14)
    spread.step()
    backend = spread.runner.attn_backend
    assert (backend.prefill_room or backend.step).new.sum() == 7 + 3


def test_a_prompt_is_scored_as_in_one_piece(spread):
    def submit():
        reqs = beside(spread, [{"new_tokens": 20}], [((40,), {"return_logprob": True})])
        reqs[1].logprob_start_len = 0
        served.append(reqs[1].logprob)
        return reqs

    served = []
    both_ways(spread, submit)
    single, pieces = (torch.tensor(each.input_token_logprobs_val[1:]) for each in served)
    assert len(pieces) == 39
    torch.testing.assert_close(
        pieces, single, atol=1e-4 if spread.device.type == "cpu" else 0.1, rtol=0
    )


@pytest.mark.parametrize("place", range(1, STEPS + 2))
def test_a_stop_in_any_step_ends_the_reply_and_misleads_no_later_hit(spread, judge, place):
    for seed in range(9):
        probe = spread.admit(9, tokens=text(seed, 9), new_tokens=place + 1)
        spread.drain()
        *before, stop = probe.output_ids
        if stop not in before:
            break
    sampling = {"ignore_eos": False, "stop_token_ids": [stop]}
    stopped = spread.admit(9, tokens=text(seed, 9), new_tokens=99, sampling=sampling)
    spread.step()
    other = spread.admit(55)
    spread.drain()
    assert stopped.output_ids == probe.output_ids
    turn = ask(spread, [*text(seed, 9), *stopped.output_ids], 1)
    spread.drain()
    assert_right(judge, [other, turn])


def test_any_schedule_gives_the_right_tokens_and_leaks_no_slot(spread, judge):
    any_schedule(spread, judge, random.Random(1))


def test_its_steps_read_a_shared_prefix_once(spread, judge, monkeypatch):
    monkeypatch.setattr(spread.ours.groups, "rule", Rule(0, 0))
    reqs = spread.until_cached([ask(spread, PAGE, seed, new_tokens=20) for seed in range(3)])
    status.counts.clear()
    reqs.append(spread.admit(21))
    spread.drain()
    assert status.counts["shared.mixed.steps"] == status.counts["mixed.spread_steps"] == STEPS
    assert_right(judge, reqs)


def test_a_grammar_keeps_a_visit_to_one_step(spread):
    spread.admit(5, new_tokens=40)
    spread.step()
    req, other = spelling(spread, "abcdef"), spread.admit(20)
    spread.until_cached([other])
    assert not status.counts["mixed.spread_steps"]
    while not req.finished():
        spread.step()
    spread.until_cached([spread.admit(20)])
    assert spread.scheduler.tokenizer.decode(req.output_ids[:-1]) == "abcdef"


@pytest.mark.parametrize(
    ("streams", "backlog", "piece", "tokens"),
    [
        (32, 928, 160, 480),
        (32, 9280, 224, 448),
        (32, 32_000, 928, 928),
        (1, 928, 895, 895),
        (128, 928, 512, 512),
    ],
)
def test_pieces_grow_with_the_backlog_of_each_stream(streams, backlog, piece, tokens):
    pace = Pace(1536, 0, small_step=192, small_steps=3, backlog=backlog)
    assert (pace.choose(streams), pace.piece) == (tokens, piece)
