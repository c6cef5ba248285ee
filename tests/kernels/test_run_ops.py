"""The kernels that runs launch: a step's inputs, and sampling."""

import numpy as np
import pytest
import torch

from sglang_mm_resident._engine.plan import Plan
from sglang_mm_resident.kernels import _advance, _sample
from tests.kernels import aot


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


WHOLE = 2**30
DRAWS = [_sample.draw_tokens, _sample.draw_tokens_twin]


def draw(op, logits, settings, device, mask=None, penalties=()):
    """Each row of `settings` is a temperature, top-k, top-p, min-p and a uniform number."""
    temperatures, top_ks, *rest, uniforms = torch.tensor(settings).T.contiguous().to(device)
    logprobs, tables = torch.empty_like(uniforms), (temperatures, top_ks.int(), *rest, *penalties)
    return op(logits.to(device, copy=True), logprobs, uniforms, mask, *tables).tolist(), logprobs


def require_drawn(token, logprob, logits, temperature, top_k, top_p, min_p, uniform):
    """In float64, with the filters of SGLang's sampler."""
    logprobs = (logits.double() / temperature).log_softmax(0).numpy()
    probs = np.exp(logprobs)
    order = np.arange(len(probs)) if top_k == WHOLE else np.argsort(-probs, kind="stable")[:top_k]
    kept = probs[order]
    kept = kept[(kept.cumsum() - kept <= top_p) & (kept >= kept[0] * min_p)]
    ends = np.array([uniform - 2e-6, uniform + 2e-6]) * kept.sum()
    first, last = np.searchsorted(kept.cumsum(), ends, side="right")
    assert token in order[first : last + 1]
    assert logprob.item() == pytest.approx(logprobs[token], abs=1e-4)


@pytest.mark.parametrize("op", DRAWS)
@pytest.mark.parametrize("vocabulary", [40, 5000, 151936])
def test_a_token_is_drawn_among_those_that_pass_every_filter(op, vocabulary, device):
    logits = 3 * torch.randn(9, vocabulary, generator=torch.Generator().manual_seed(vocabulary))
    logits[1, :30] += 12  # many in one block
    logits[2] = logits[2].round()  # ties
    logits[3, 3:] = logits[8, : vocabulary // 2] = -torch.inf
    logits[4] -= 60
    settings = [(1, 1, 1, 0, 0.9), (0.7, 20, 1, 0, 0.99), (1, 64, 1, 0, 0.93), (1, 20, 1, 0, 0.999)]
    settings += [(1, 50, 0.3, 0, 0.95), (2, 50, 1, 0.2, 0.95)]
    settings += [(1, WHOLE, 1, 0, 0.37), (0.6, WHOLE, 1, 0, 0.995), (1.5, WHOLE, 1, 0, 0.01)]
    for *found, given in zip(*draw(op, logits, settings, device), logits, settings, strict=True):
        require_drawn(*found, *given)


@pytest.mark.parametrize("op", DRAWS)
def test_penalties_and_the_mask_come_first_and_the_token_is_counted(op, device):
    seeded = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(4, 2080, generator=seeded)
    logits[3] -= 20
    counts = torch.randint(3, (3, 2080), generator=seeded, dtype=torch.int32)
    allowed = torch.rand(4, 2080, generator=seeded) < 0.3
    weights, slots = torch.tensor([[0.5, 0, -0.2], [0, 1.5, 1], [1, 1.3, 1.1]]), [2, -1, 0, 1]
    right = logits.double()
    for row, slot in enumerate(slots):
        for token in counts[slot].nonzero()[:, 0].tolist() if slot >= 0 else ():
            frequency, presence, repetition = weights[:, slot].tolist()
            lowered = right[row, token].item() - frequency * counts[slot, token].item() - presence
            right[row, token] = lowered * repetition if lowered < 0 else lowered / repetition
    right[~allowed] = -torch.inf
    bits = np.packbits(allowed.numpy(), axis=1, bitorder="little").view(np.int32)
    given = torch.from_numpy(bits), torch.tensor(slots), counts, counts.sum(1).int(), weights
    mask, *tables, weights = (each.to(device, copy=True) for each in given)
    settings = [
        (1, 1, 1, 0, 0.5),
        (1, 20, 1, 0, 0.9),
        (1, WHOLE, 1, 0, 0.6),
        (0.7, 20, 0.8, 0, 0.8),
    ]
    tokens, logprobs = draw(
        op, logits, settings, device, mask, (*tables, weights.view(torch.int32))
    )
    for *found, given in zip(tokens, logprobs, right, settings, strict=True):
        require_drawn(*found, *given)
    assert (tables[1].cpu() - counts).nonzero().tolist() == sorted(
        [slot, token] for slot, token in zip(slots, tokens, strict=True) if slot >= 0
    )
    assert tables[2].tolist() == (counts.sum(1) + 1).tolist()


@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_a_row_without_numbers_gives_a_token_of_the_vocabulary(value, device):
    settings = [(1, top_k, 1, 0, 0.99) for top_k in (20, WHOLE)]
    tokens, _ = draw(_sample.draw_tokens, torch.full((2, 1300), value), settings, device)
    assert all(0 <= token < 1300 for token in tokens)


def compiled(target):
    """Absent penalties or a missing mask must not make a server compile again."""
    given = _sample.sample(lambda *shape: torch.randn(shape), 151936).arguments
    calls = given, (*given[:3], None, *given[4:8])
    launches = aot.capture(lambda: [_sample.draw_tokens(*call) for call in calls])
    return len({each.variant(target): each.compile(target) for each in launches})


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_two_kernels_serve_every_kind_of_sampling(target):
    assert aot.without_interpreter(compiled, target) == 2
