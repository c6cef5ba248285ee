"""Samples from each row's few likeliest tokens, in one pass over the vocabulary.

A row is read as a table, and a program keeps the largest entry of each column. It then takes
tokens in falling order, and reads again only the column that each came from.
"""

import torch
import triton
import triton.language as tl

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._small import Draw, Sample, require_shape

LARGEST_K = 64
_COLUMNS, _LINES_A_LOAD = 1024, 8


@triton.jit
def _ranked(probs, token, VOCABULARY: tl.constexpr):  # type: ignore[no-untyped-def]
    """Integers that order as the probabilities do, and among equals put the lower token first."""
    bits = tl.load(probs + token, token < VOCABULARY, 0).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return (bits.to(tl.int64) << 32) | (0x7FFFFFFF - token).to(tl.int64)


@triton.jit(do_not_specialize_on_alignment=["top_ks", "top_ps", "min_ps"])
def top_k_kernel(  # type: ignore[no-untyped-def]
    out, probs, top_ks, top_ps, min_ps, uniforms,
    VOCABULARY: tl.constexpr, COLUMNS: tl.constexpr, LINES: tl.constexpr,
    LINES_A_LOAD: tl.constexpr, LARGEST_K: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    probs += row.to(tl.int64) * VOCABULARY
    column, place = tl.arange(0, COLUMNS), tl.arange(0, LARGEST_K)
    block = tl.arange(0, LINES_A_LOAD)[:, None] * COLUMNS + column[None, :]
    heads = tl.zeros((COLUMNS,), tl.int64)
    for start in range(0, VOCABULARY, LINES_A_LOAD * COLUMNS):
        heads = tl.maximum(heads, tl.max(_ranked(probs, start + block, VOCABULARY), 0))

    top_k, top_p = tl.load(top_ks + row), tl.load(top_ps + row)
    head = tl.max(heads, 0)
    prob = (head >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    least = prob * tl.load(min_ps + row)
    tokens = tl.zeros((LARGEST_K,), tl.int32) + (0x7FFFFFFF - head.to(tl.int32))
    masses = tl.zeros((LARGEST_K,), tl.float32)  # of the likelier tokens
    mass, taken = tl.zeros((), tl.float32), tl.zeros((), tl.int32)
    while (taken < top_k) & (mass <= top_p) & (prob >= least) & (prob > 0):
        token = 0x7FFFFFFF - head.to(tl.int32)
        tokens = tl.where(place == taken, token, tokens)
        masses = tl.where(place == taken, mass, masses)
        mass += prob
        taken += 1
        rest = _ranked(probs, tl.arange(0, LINES) * COLUMNS + token % COLUMNS, VOCABULARY)
        heads = tl.where(heads == head, tl.max(tl.where(rest < head, rest, 0), 0), heads)
        head = tl.max(heads, 0)
        prob = (head >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    reached = (place < taken) & (masses <= tl.load(uniforms + row) * mass)
    chosen = tl.max(tl.where(reached, place, 0), 0)
    tl.store(out + row, tl.sum(tl.where(place == chosen, tokens, 0), 0))


def sample_top_k(
    probs: torch.Tensor,
    top_ks: torch.Tensor,
    top_ps: torch.Tensor,
    min_ps: torch.Tensor,
    uniforms: torch.Tensor,
) -> torch.Tensor:
    """A token must pass all three filters. No `top_ks` may be above `LARGEST_K`."""
    rows, vocabulary = probs.shape
    require_shape("probs", probs, (rows, vocabulary), torch.float32)
    if not uses_triton(probs):
        return sample_top_k_twin(probs, top_ks, top_ps, min_ps, uniforms)
    out = probs.new_empty(rows, dtype=torch.int64)
    lines = triton.next_power_of_2(triton.cdiv(vocabulary, _COLUMNS))
    sizes = vocabulary, _COLUMNS, lines, _LINES_A_LOAD, LARGEST_K
    top_k_kernel[(rows,)](out, probs, top_ks, top_ps, min_ps, uniforms, *sizes, num_warps=8)
    return out


def sample_top_k_twin(
    probs: torch.Tensor,
    top_ks: torch.Tensor,
    top_ps: torch.Tensor,
    min_ps: torch.Tensor,
    uniforms: torch.Tensor,
) -> torch.Tensor:
    likeliest, tokens = (x[:, :LARGEST_K] for x in probs.sort(descending=True, stable=True))
    masses = likeliest.cumsum(1) - likeliest
    kept = torch.arange(tokens.shape[1], device=probs.device) < top_ks[:, None]
    kept &= (masses <= top_ps[:, None]) & (likeliest >= likeliest[:, :1] * min_ps[:, None])
    kept &= likeliest > 0
    drawn = uniforms * (likeliest * kept).sum(1)
    chosen = (kept & (masses <= drawn[:, None])).sum(1, keepdim=True) - 1
    return tokens.gather(1, chosen.clamp(min=0))[:, 0]


def sample(draw: Draw, vocabulary: int) -> Sample:
    probs = (4 * draw(3, vocabulary).float()).softmax(1)
    top_ps, min_ps, uniforms = probs.new_tensor([[1, 0.5, 1], [0, 0, 0.1], [0.97, 0.8, 0.9]])
    given = probs, probs.new_tensor([20, 64, 64], dtype=torch.int32), top_ps, min_ps, uniforms
    return Sample("sampling", sample_top_k, sample_top_k_twin, given, 0)
