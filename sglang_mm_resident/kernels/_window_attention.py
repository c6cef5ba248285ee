"""The rotary embedding and attention within short windows, from a packed qkv.

One program holds a whole window, so q and k are rotated as they are read and never stored.
Triton's tiles are powers of two. A head of 80 is read as 64 + 16 lanes, and a half as 32 + 16.
"""

import itertools
import math

import torch
import triton
import triton.language as tl
from torch.nn import functional

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._checks import require
from sglang_mm_resident.kernels._dot import dot
from sglang_mm_resident.kernels._samples import FP32_ERROR, Draw, Sample
from sglang_mm_resident.kernels._vision_rotary import packed, require_packed, vision_rotary_twin

LONGEST_WINDOW = 128


@triton.jit
def _scores(
    q: tl.tensor,
    turn: tl.tensor,
    live: tl.tensor,
    K_AT: tl.constexpr,
    HALF: tl.constexpr,
    FIRST: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """What the pairs from FIRST to FIRST + LANES add to q . k."""
    lane = FIRST + tl.arange(0, LANES)[None, :]
    live &= lane < HALF
    cos, sin = tl.load(turn + lane, live, 0.0), tl.load(turn + HALF + lane, live, 0.0)
    qx, qy = tl.load(q + lane, live, 0.0), tl.load(q + HALF + lane, live, 0.0)
    kx, ky = tl.load(q + K_AT + lane, live, 0.0), tl.load(q + K_AT + HALF + lane, live, 0.0)
    q_low, q_high = (qx * cos - qy * sin).to(qx.dtype), (qy * cos + qx * sin).to(qx.dtype)
    k_low, k_high = (kx * cos - ky * sin).to(kx.dtype), (ky * cos + kx * sin).to(kx.dtype)
    scores = dot(q_low, k_low.T)
    return dot(q_high, k_high.T, scores)


@triton.jit
def _values(
    v: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, FIRST: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    lane = FIRST + tl.arange(0, LANES)[None, :]
    return tl.load(v + lane, live & (lane < SIZE), 0.0)


@triton.jit
def _mix(
    out: tl.tensor,
    weights: tl.tensor,
    total: tl.tensor,
    values: tl.tensor,
    live: tl.tensor,
    SIZE: tl.constexpr,
    FIRST: tl.constexpr,
) -> None:
    lane = FIRST + tl.arange(0, values.shape[1])[None, :]
    mixed = dot(weights.to(values.dtype), values)
    tl.store(out + lane, mixed * (1 / total), live & (lane < SIZE))


@triton.jit
def window_attention_kernel(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    scale_log2: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WINDOW: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = 2 * HALF
    WIDTH: tl.constexpr = HEADS * SIZE
    window, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start = tl.load(bounds + window)
    length = tl.load(bounds + window + 1) - start
    if length > 0:
        first = start.to(tl.int64)
        row = tl.arange(0, WINDOW)[:, None]
        live = row < length
        q = qkv + first * (3 * WIDTH) + (row * (3 * WIDTH) + head * SIZE)
        turn = cos_sin + first * SIZE + row * SIZE
        values = _values(q + 2 * WIDTH, live, SIZE, 0, 2 * MAIN)
        if REST:
            other_values = _values(q + 2 * WIDTH, live, SIZE, 2 * MAIN, 2 * REST)
        scores = _scores(q, turn, live, WIDTH, HALF, 0, MAIN)
        if REST:
            # A product needs at least 16 lanes.
            scores += _scores(q, turn, live, WIDTH, HALF, MAIN, max(REST, 16))
        scores = tl.where(
            tl.arange(0, WINDOW)[None, :] < length, scores * scale_log2, -float("inf")
        )
        weights = tl.exp2(scores - tl.max(scores, 1, keep_dims=True))
        total = tl.sum(weights, 1, keep_dims=True)
        mixed = out + first * WIDTH + (row * WIDTH + head * SIZE)
        _mix(mixed, weights, total, values, live, SIZE, 0)
        if REST:
            _mix(mixed, weights, total, other_values, live, SIZE, 2 * MAIN)


def window_attention(
    qkv: torch.Tensor, cos_sin: torch.Tensor, bounds: torch.Tensor, longest: int
) -> torch.Tensor:
    """Attention within each window, after `vision_rotary`'s rotation. `qkv` is left as it is.

    Window i is rows `bounds[i]` to `bounds[i + 1]`: at most `longest`, and possibly none. The
    bounds run from 0 to the row count. Returns (rows, heads, head_size).
    """
    require_packed(qkv, cos_sin)
    require("bounds", bounds, (len(bounds),), [torch.int32])
    if not 0 < longest <= LONGEST_WINDOW:
        raise ValueError(f"longest must be from 1 to {LONGEST_WINDOW}, not {longest}")
    if not uses_triton(qkv):
        return window_attention_twin(qkv, cos_sin, bounds, longest)
    rows, _, heads, size = qkv.shape
    # Two powers of two that cover half a head. The second may be 0.
    half, main = size // 2, max(16, 1 << (size.bit_length() - 2))
    rest = max(8, triton.next_power_of_2(half - main)) if half > main else 0
    out = qkv.new_empty(rows, heads, size)
    window_attention_kernel[((len(bounds) - 1) * heads,)](
        *(qkv, cos_sin, bounds, out, math.log2(math.e) / math.sqrt(size)),
        *(heads, half, max(16, triton.next_power_of_2(longest)), main, rest),
    )
    return out


def window_attention_twin(
    qkv: torch.Tensor, cos_sin: torch.Tensor, bounds: torch.Tensor, longest: int
) -> torch.Tensor:
    rotated = qkv.clone()
    vision_rotary_twin(rotated, cos_sin)
    return attend_within(rotated.float(), bounds).to(qkv.dtype)


def attend_within(qkv: torch.Tensor, bounds: torch.Tensor) -> torch.Tensor:
    """Torch's attention, between each two bounds. It reads them back."""
    out = torch.empty_like(qkv[:, 0])
    for start, end in itertools.pairwise(dict.fromkeys(bounds.tolist())):
        q, k, v = qkv[None, start:end].permute(2, 0, 3, 1, 4)
        out[start:end] = functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)
    return out


def sample(draw: Draw, heads: int, size: int, longest: int) -> Sample:
    qkv, cos_sin = packed(draw, longest + 1, heads, size)
    bounds = torch.tensor([0, 1, 1, longest + 1], dtype=torch.int32, device="cpu")
    # The kernel rounds the softmax's weights to the dtype, as flash attention does.
    given, error = (qkv, cos_sin, bounds, longest), FP32_ERROR + 2 * torch.finfo(qkv.dtype).eps
    return Sample("window attention", window_attention, window_attention_twin, given, error)
