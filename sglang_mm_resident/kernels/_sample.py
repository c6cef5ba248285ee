"""Penalties, a grammar's mask, temperature, filters, the draw and its log-prob, in two launches.

The first cuts each row of logits into blocks, and keeps each block's likeliest token and its mass.
The second draws a token from those summaries, and reads again only the blocks that it needs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._checks import require
from sglang_mm_resident.kernels._samples import Draw, Sample

LARGEST_K = 64
_BLOCK = 1024
_NO_TOKEN = tl.constexpr(-(2**63) + 1)


class Filters(NamedTuple):
    """A token must pass them all. A row with a top-k above `LARGEST_K` is not filtered at all."""

    temperatures: torch.Tensor
    top_ks: torch.Tensor
    top_ps: torch.Tensor
    min_ps: torch.Tensor


class Penalties(NamedTuple):
    slots: torch.Tensor  # each row's in the tables below, or -1
    counts: torch.Tensor  # (slots, vocabulary): how often each token was drawn
    lengths: torch.Tensor  # how many were
    weights: torch.Tensor  # (3 or more, slots): frequency, presence and repetition, as fp32's bits


@triton.jit
def _rank(logit, token, VOCABULARY: tl.constexpr):  # type: ignore[no-untyped-def]
    """Integers that order as the logits do, and among equals put the lower token first."""
    bits = tl.where(logit == 0, 0, logit.to(tl.int32, bitcast=True))
    ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)
    return tl.where(token < VOCABULARY, (ordered << 32) | (0x7FFFFFFF - token), _NO_TOKEN)


@triton.jit
def _logit(rank):  # type: ignore[no-untyped-def]
    ordered = (rank >> 32).to(tl.int32)
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _pick(masses, share, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    """The entry in which that share of the whole ends, and how far into it."""
    place = tl.arange(0, SIZE)
    beyond = share * tl.sum(masses, 0) - (tl.cumsum(masses, 0) - masses)
    chosen = tl.max(tl.where((masses > 0) & (beyond >= 0), place, 0), 0)
    return chosen, tl.sum(tl.where(place == chosen, beyond / masses, 0), 0)


@triton.jit(
    do_not_specialize=["mask_words", "capacity"],
    do_not_specialize_on_alignment=["temperatures", "mask", "slots", "weights"],
)
def summarise_kernel(  # type: ignore[no-untyped-def]
    heads, masses, logits, temperatures, mask, slots, counts, weights, mask_words, capacity,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token = block * BLOCK + tl.arange(0, BLOCK)
    real, places = token < VOCABULARY, logits + row * VOCABULARY + token
    logit = tl.load(places, real, -float("inf"))
    slot = tl.load(slots + row, capacity > 0, -1)
    if slot >= 0:
        count = tl.load(counts + slot * VOCABULARY + token, real, 0)
        frequency = tl.load(weights + slot).to(tl.float32, bitcast=True)
        presence = tl.load(weights + capacity + slot).to(tl.float32, bitcast=True)
        repetition = tl.load(weights + 2 * capacity + slot).to(tl.float32, bitcast=True)
        lowered = logit - (count * frequency + presence)
        scaled = tl.where(lowered < 0, lowered * repetition, lowered / repetition)
        logit = tl.where(count > 0, scaled, logit)
        tl.store(places, logit, count > 0)
    if mask_words > 0:
        word = tl.load(mask + row * mask_words + token // 32, real, -1)
        forbidden = ((word >> (token % 32)) & 1) == 0
        logit = tl.where(forbidden, -float("inf"), logit)
        tl.store(places, logit, real & forbidden)
    head = tl.max(_rank(logit, token, VOCABULARY), 0)
    mass = tl.exp((logit - _logit(head)) / tl.load(temperatures + row))
    summary = row * tl.num_programs(0) + block
    tl.store(heads + summary, head)
    tl.store(masses + summary, tl.sum(tl.where(logit > -float("inf"), mass, 0), 0))


@triton.jit(
    do_not_specialize=["capacity"],
    do_not_specialize_on_alignment=[*Filters._fields, "uniforms", "slots", "counts", "lengths"],
)
def draw_kernel(  # type: ignore[no-untyped-def]
    tokens, logprobs, heads, masses, logits, uniforms, temperatures, top_ks, top_ps, min_ps,
    slots, counts, lengths, capacity,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr, LARGEST_K: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    temperature, uniform = tl.load(temperatures + row), tl.load(uniforms + row)
    blocks, block = (VOCABULARY + BLOCK - 1) // BLOCK, tl.arange(0, BLOCKS)
    head_of = tl.load(heads + row * blocks + block, block < blocks, _NO_TOKEN)
    mass_of = tl.load(masses + row * blocks + block, block < blocks, 0)
    head = tl.max(head_of, 0)
    peak = _logit(head)
    mass_of = tl.where(mass_of > 0, mass_of * tl.exp((_logit(head_of) - peak) / temperature), 0)
    total, top_k = tl.sum(mass_of, 0), tl.load(top_ks + row)
    if top_k > LARGEST_K:
        chosen, share = _pick(mass_of, uniform, BLOCKS)
        inside = chosen * BLOCK + tl.arange(0, BLOCK)
        logit = tl.load(logits + inside, inside < VOCABULARY, -float("inf"))
        offset, _ = _pick(tl.exp((logit - peak) / temperature), share, BLOCK)
        token = chosen * BLOCK + offset
    else:
        token = _among_likeliest(
            logits, head_of, temperature, uniform, top_k, tl.load(top_ps + row) * total,
            tl.load(min_ps + row), VOCABULARY, BLOCK, LARGEST_K,
        )  # fmt: skip
    tl.store(tokens + row, token)
    tl.store(logprobs + row, (tl.load(logits + token) - peak) / temperature - tl.log(total))
    slot = tl.load(slots + row, capacity > 0, -1)
    if slot >= 0:
        tl.atomic_add(counts + slot * VOCABULARY + token, 1)
        tl.atomic_add(lengths + slot, 1)


@triton.jit
def _among_likeliest(  # type: ignore[no-untyped-def]
    logits, head_of, temperature, uniform, top_k, most_mass, least_mass,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, LARGEST_K: tl.constexpr,
):  # fmt: skip
    """Takes tokens in falling order. Masses are in units of the likeliest one's."""
    head, place = tl.max(head_of, 0), tl.arange(0, LARGEST_K)
    peak, mass = _logit(head), tl.full((), 1, tl.float32)
    tokens = tl.zeros((LARGEST_K,), tl.int32) + (0x7FFFFFFF - head.to(tl.int32))
    masses = tl.zeros((LARGEST_K,), tl.float32)
    likelier, taken = tl.zeros((), tl.float32), tl.zeros((), tl.int32)
    while (taken < top_k) & (likelier <= most_mass) & (mass >= least_mass) & (mass > 0):
        token = 0x7FFFFFFF - head.to(tl.int32)
        tokens = tl.where(place == taken, token, tokens)
        masses = tl.where(place == taken, mass, masses)
        likelier += mass
        taken += 1
        inside = token // BLOCK * BLOCK + tl.arange(0, BLOCK)
        rest = _rank(tl.load(logits + inside, inside < VOCABULARY, 0), inside, VOCABULARY)
        following = tl.max(tl.where(rest < head, rest, _NO_TOKEN), 0)
        head_of = tl.where(head_of == head, following, head_of)
        head = tl.max(head_of, 0)
        mass = tl.exp((_logit(head) - peak) / temperature)
    chosen, _ = _pick(masses, uniform, LARGEST_K)
    return tl.sum(tl.where(place == chosen, tokens, 0), 0)


def draw_tokens(
    logits: torch.Tensor,
    logprobs: torch.Tensor,
    uniforms: torch.Tensor,
    mask: torch.Tensor | None,
    *tables: torch.Tensor,
) -> torch.Tensor:
    """`tables` are `Filters`, then any `Penalties`. `mask` has a set bit for each allowed token.

    It adjusts `logits`, fills `logprobs` and counts each token drawn, all in place.
    """
    rows, vocabulary = logits.shape
    require("logits", logits, (rows, vocabulary), [torch.float32])
    if mask is not None:
        require("mask", mask, (rows, triton.cdiv(vocabulary, 32)), [torch.int32])
    if not uses_triton(logits):
        return draw_tokens_twin(logits, logprobs, uniforms, mask, *tables)
    blocks, (filters, penalties) = triton.cdiv(vocabulary, _BLOCK), _parted(tables)
    tokens, masses = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, blocks)
    # What is absent is never read. Stand-ins of its type spare a kernel for each combination.
    unread = tokens.view(torch.int32)
    slots, counts, lengths, weights = penalties or (tokens, unread, unread, unread)
    capacity = len(lengths) if penalties else 0
    mask, words = (unread, 0) if mask is None else (mask, mask.shape[1])
    sources = tokens.new_empty(rows, blocks), masses, logits
    summarise_kernel[(blocks, rows)](
        *sources, filters.temperatures, mask, slots, counts, weights, words, capacity,
        vocabulary, _BLOCK,
    )  # fmt: skip
    draw_kernel[(rows,)](
        tokens, logprobs, *sources, uniforms, *filters, slots, counts, lengths, capacity,
        vocabulary, _BLOCK, triton.next_power_of_2(blocks + 1), LARGEST_K,
    )  # fmt: skip
    return tokens


def draw_tokens_twin(
    logits: torch.Tensor,
    logprobs: torch.Tensor,
    uniforms: torch.Tensor,
    mask: torch.Tensor | None,
    *tables: torch.Tensor,
) -> torch.Tensor:
    (temperatures, top_ks, top_ps, min_ps), penalties = _parted(tables)
    place = torch.arange(logits.shape[1], device=logits.device)
    if penalties:
        slots = penalties.slots[rows := penalties.slots >= 0]
        frequency, presence, repetition = penalties.weights.view(torch.float32)[:3, slots, None]
        lowered = logits[rows] - (penalties.counts[slots] * frequency + presence)
        scaled = torch.where(lowered < 0, lowered * repetition, lowered / repetition)
        logits[rows] = scaled.where(penalties.counts[slots] > 0, logits[rows])
    if mask is not None:
        logits.masked_fill_((mask[:, place // 32] >> place % 32) & 1 == 0, -torch.inf)
    every, whole = (logits / temperatures.view(-1, 1)).log_softmax(1), top_ks[:, None] > LARGEST_K
    order = place.where(whole, logits.argsort(descending=True, stable=True))
    probs = every.gather(1, order).exp()
    likelier = probs.cumsum(1) - probs
    kept = (place < top_ks[:, None]) & (likelier <= top_ps[:, None])
    probs *= whole | kept & (probs >= probs[:, :1] * min_ps[:, None])
    reached = (probs > 0) & (likelier <= (uniforms * probs.sum(1))[:, None])
    tokens = order.gather(1, (place * reached).amax(1, keepdim=True))
    logprobs[:] = every.gather(1, tokens)[:, 0]
    if penalties:
        penalties.counts[slots, tokens[rows, 0]] += 1
        penalties.lengths[slots] += 1
    return tokens[:, 0]


def _parted(tables: tuple[torch.Tensor, ...]) -> tuple[Filters, Penalties | None]:
    return Filters(*tables[:4]), Penalties(*tables[4:]) if tables[4:] else None


def sample(draw: Draw, vocabulary: int) -> Sample:
    logits = 4 * draw(3, vocabulary).float()
    logits[2, -9:] += 30  # or rounding could move a draw from the whole vocabulary
    floats = [[0.7, 1, 2], [1, 0.5, 1], [0.1, 0, 0], [0.97, 0.8, 0.9]]
    temperatures, top_ps, min_ps, uniforms = logits.new_tensor(floats)
    top_ks = logits.new_tensor([20, 64, 2**30], dtype=torch.int32)
    counts = (logits[:2] > 4).int()
    weights = logits.new_tensor([[0.3, 0], [1.5, 0], [1, 1.2]]).view(torch.int32)
    penalties = top_ks.new_tensor([0, 1, -1]).long(), counts, counts.sum(1).int(), weights
    mask = top_ks.new_full((3, triton.cdiv(vocabulary, 32)), -6)
    given = logits, torch.zeros_like(uniforms), uniforms, mask, temperatures, top_ks, top_ps, min_ps
    return Sample("sampling", draw_tokens, draw_tokens_twin, (*given, *penalties), 1e-4)
