"""A vision tower's attention within each frame, from a packed qkv.

The grid follows only the counts of rows and frames, so a graph serves frames of any size. Triton's
tiles are powers of two, so a head of 72 or 80 is read as 64 + 16 lanes.
"""

import math

import torch
import triton
import triton.language as tl

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._checks import require
from sglang_mm_resident.kernels._dot import dot
from sglang_mm_resident.kernels._samples import FP32_ERROR, Draw, Sample
from sglang_mm_resident.kernels._window_attention import attend_within

_QUERIES, _FRAMES_AT_A_TIME = 64, tl.constexpr(128)


@triton.jit
def _lanes(  # type: ignore[no-untyped-def]
    rows, live, SIZE: tl.constexpr, FIRST: tl.constexpr, LANES: tl.constexpr
):  # fmt: skip
    lane = FIRST + tl.arange(0, LANES)[None, :]
    return rows[:, None] + lane, live[:, None] & (lane < SIZE)


@triton.jit
def _read(  # type: ignore[no-untyped-def]
    rows, live, SIZE: tl.constexpr, FIRST: tl.constexpr, LANES: tl.constexpr
):  # fmt: skip
    at, within = _lanes(rows, live, SIZE, FIRST, LANES)
    return tl.load(at, within, 0.0)


@triton.jit(do_not_specialize=["frames"])
def frame_attention_kernel(  # type: ignore[no-untyped-def]
    qkv, bounds, out, frames, scale_log2, HEADS: tl.constexpr, SIZE: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Frame f has the tiles from `bounds[f] // QUERIES + f` on, which is at most one too many."""
    WIDTH: tl.constexpr = HEADS * SIZE
    tile, head, frame = tl.program_id(0), tl.program_id(1), 0
    for first in range(1, frames, _FRAMES_AT_A_TIME):
        other = first + tl.arange(0, _FRAMES_AT_A_TIME)
        its_tile = tl.load(bounds + other, other < frames, 0) // QUERIES + other
        frame += tl.sum(((other < frames) & (its_tile <= tile)).to(tl.int32))
    start = tl.load(bounds + frame)
    length, done = tl.load(bounds + frame + 1) - start, (tile - frame - start // QUERIES) * QUERIES
    if done >= length:
        return
    qkv += start.to(tl.int64) * (3 * WIDTH) + head * SIZE
    row = done + tl.arange(0, QUERIES)
    queries, live = qkv + row.to(tl.int64) * (3 * WIDTH), row < length
    q, mixed = _read(queries, live, SIZE, 0, MAIN), tl.zeros([QUERIES, MAIN], tl.float32)
    if REST:
        q_rest = _read(queries, live, SIZE, MAIN, REST)
        mixed_rest = tl.zeros([QUERIES, REST], tl.float32)
    peak, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    for first in range(0, length, KEYS):
        key = first + tl.arange(0, KEYS)
        k, real = qkv + key.to(tl.int64) * (3 * WIDTH) + WIDTH, key < length
        scores = dot(q, _read(k, real, SIZE, 0, MAIN).T)
        if REST:
            scores = dot(q_rest, _read(k, real, SIZE, MAIN, REST).T, scores)
        scores = tl.where(real[None, :], scores * scale_log2, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total, rounded = higher, total * fade + tl.sum(weights, 1), weights.to(q.dtype)
        mixed = dot(rounded, _read(k + WIDTH, real, SIZE, 0, MAIN), mixed * fade[:, None])
        if REST:
            values = _read(k + WIDTH, real, SIZE, MAIN, REST)
            mixed_rest = dot(rounded, values, mixed_rest * fade[:, None])
    results, share = out + (start + row).to(tl.int64) * WIDTH + head * SIZE, (1 / total)[:, None]
    at, within = _lanes(results, live, SIZE, 0, MAIN)
    tl.store(at, mixed * share, within)
    if REST:
        at, within = _lanes(results, live, SIZE, MAIN, REST)
        tl.store(at, mixed_rest * share, within)


def frame_attention(qkv: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """Frame i is rows `bounds[i]` to `bounds[i + 1]`, and possibly none. The bounds run from 0 to
    the row count. Returns (rows, heads, head_size).
    """
    require("qkv", qkv, ("rows", 3, "heads", "size"))
    require("bounds", bounds, (len(bounds),), [torch.int32])
    if not uses_triton(qkv):
        return frame_attention_twin(qkv, bounds)
    (rows, _, heads, size), frames = qkv.shape, len(bounds) - 1
    main = max(16, 1 << (size.bit_length() - 1))
    rest = max(16, triton.next_power_of_2(size - main)) if size > main else 0
    out = qkv.new_empty(rows, heads, size)
    frame_attention_kernel[(rows // _QUERIES + frames, heads)](
        *(qkv, bounds, out, frames, math.log2(math.e) / math.sqrt(size)),
        *(heads, size, main, rest, _QUERIES, 128 // qkv.itemsize),
    )
    return out


def frame_attention_twin(qkv: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    return attend_within(qkv.float(), bounds).to(qkv.dtype)


def sample(draw: Draw, heads: int, size: int) -> Sample:
    bounds = torch.tensor([0, 3, 3, _QUERIES + 9], dtype=torch.int32, device="cpu")
    qkv = draw(_QUERIES + 9, 3, heads, size)
    error = FP32_ERROR + 2 * torch.finfo(qkv.dtype).eps  # as for windows
    return Sample("frame attention", frame_attention, frame_attention_twin, (qkv, bounds), error)
