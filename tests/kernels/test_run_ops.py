"""The kernels that runs launch: a step's inputs, and sampling among the likeliest tokens."""

import numpy as np
import pytest
import torch

from sglang_mm_resident._engine.plan import Plan
from sglang_mm_resident.kernels import _advance, _top_k


@pytest.mark.parametrize("op", [_advance.advance, _advance.advance_twin])
@pytest.mark.parametrize("rows", [1, 300])
def test_each_step_of_a_plan_gets_its_rows_inputs(op, rows, device):
    draw = np.random.default_rng(rows)
    slots, lengths = draw.permutation(400)[:rows], draw.integers(1, 70000, rows)
    counts, deltas = draw.integers(0, 5, rows), draw.integers(-900, 900, 400)
    counts[0], lengths[0] = 4, 61
    plan, cache = Plan(slots, lengths, counts, device), draw.permutation(2000)[: counts.sum()] + 1
    table = dict(zip(zip(*(x.tolist() for x in plan.new_keys), strict=True), cache, strict=True))
    inputs = _advance.StepInputs.blank(rows + 2, device)
    for step in range(plan.steps):
        tokens = draw.integers(0, 150000, rows)
        given = (torch.tensor(x, device=device) for x in (tokens, cache, deltas))
        op(plan.rows, *given, step, 64, *inputs)
        found = torch.vstack([x.long() for x in inputs]).T.tolist()
        for row, slot in enumerate(slots):
            busy, length = step < counts[row], lengths[row] + min(step + 1, counts[row])
            axes, write = [length - 1 + deltas[slot]] * 3, table[slot, length - 1] if busy else 0
            saves = busy and length % 64 == 0
            assert found[row] == [tokens[row], length - 1, *axes, length, length, write, saves]
        assert found[rows:] == [[0] * 9] * 2


def test_a_plan_counts_the_pages_that_it_opens(device):
    plan = Plan(np.arange(4), np.array([16, 15, 1, 30]), np.array([1, 1, 0, 20]), device)
    assert (plan.pages_needed(1), plan.pages_needed(16)) == (22, 3)


def drawn(probs, top_k, top_p, min_p, uniform):
    """In float64, with the filters of SGLang's sampler."""
    tokens = np.argsort(-probs, kind="stable")[:top_k]
    kept = probs[tokens]
    kept = kept[(kept.cumsum() - kept <= top_p) & (kept >= kept[0] * min_p)]
    return tokens[np.searchsorted(kept.cumsum(), uniform * kept.sum(), side="right")]


@pytest.mark.parametrize("op", [_top_k.sample_top_k, _top_k.sample_top_k_twin])
@pytest.mark.parametrize("vocabulary", [40, 5000, 151936])
def test_a_token_is_drawn_among_those_that_pass_every_filter(op, vocabulary, device):
    logits = 3 * torch.randn(6, vocabulary, generator=torch.Generator().manual_seed(vocabulary))
    logits[1, ::1024] += 12  # many in one column
    logits[2] = logits[2].round()  # ties
    logits[3, 3:] = -torch.inf  # fewer than top-k
    settings = [(1, 1, 0, 0.9), (20, 1, 0, 0.99), (64, 1, 0, 0.93), (20, 1, 0, 0.9999)]
    settings += [(50, 0.3, 0, 0.95), (50, 1, 0.2, 0.95)]
    probs, (top_ks, *rest) = logits.softmax(1), torch.tensor(settings).T.contiguous().to(device)
    right = [drawn(row, *each) for row, each in zip(probs.double().numpy(), settings, strict=True)]
    assert op(probs.to(device), top_ks.int(), *rest).tolist() == right


def test_a_row_of_nans_gives_a_token_of_the_vocabulary(device):
    probs, one = torch.full((1, 300), torch.nan, device=device), torch.ones(1, device=device)
    assert 0 <= _top_k.sample_top_k(probs, 20 * one.int(), one, 0 * one, one / 2).item() < 300
