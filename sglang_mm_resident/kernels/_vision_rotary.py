"""The vision towers' rotary embedding, in place on a packed qkv, after an optional RMSNorm.

The work is one flat run of short vectors, so no lane is padding. With a norm, a vector is a head.
"""

import math

import torch
import triton
import triton.language as tl
from torch.nn import functional

from sglang_mm_resident.kernels._backend import INTERPRETING, uses_triton
from sglang_mm_resident.kernels._checks import require
from sglang_mm_resident.kernels._samples import FP32_ERROR, ROWS, Draw, Sample

# Eight lanes a thread were fastest on an H200. The interpreter wants few programs.
_THREADS = 4096 if INTERPRETING else 128


@triton.jit(do_not_specialize=["rows"])
def vision_rotary_kernel(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    PER_HEAD: tl.constexpr = (HALF + LANES - 1) // LANES
    PER_ROW: tl.constexpr = 2 * HEADS * PER_HEAD
    # One 64-bit division a program; the vectors count from the start of its first row.
    first = tl.program_id(0).to(tl.int64) * VECTORS
    first_row = first // PER_ROW
    vector = (first % PER_ROW).to(tl.int32) + tl.arange(0, VECTORS)
    row, head = vector // PER_ROW, vector % PER_ROW // PER_HEAD
    lane = (vector % PER_HEAD * LANES)[:, None] + tl.arange(0, LANES)[None, :]
    live = (row < rows - first_row.to(tl.int32))[:, None]
    if LANES > HALF:
        live = live & (lane < HALF)

    low = qkv + first_row * (6 * HEADS * HALF)
    low += ((row * 3 * HEADS + head) * (2 * HALF))[:, None] + lane
    turn = cos_sin + first_row * (2 * HALF) + ((row * (2 * HALF))[:, None] + lane)
    x, y = tl.load(low, live, 0.0).to(tl.float32), tl.load(low + HALF, live, 0.0).to(tl.float32)
    if q_gain is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / (2 * HALF) + eps)
        at, is_q = tl.arange(0, LANES)[None, :], (head < HEADS)[:, None]
        x *= scale * tl.where(
            is_q, tl.load(q_gain + at, at < HALF), tl.load(k_gain + at, at < HALF)
        )
        q_high, k_high = (
            tl.load(q_gain + HALF + at, at < HALF),
            tl.load(k_gain + HALF + at, at < HALF),
        )
        y *= scale * tl.where(is_q, q_high, k_high)
    cos, sin = tl.load(turn, live), tl.load(turn + HALF, live)
    tl.store(low, x * cos - y * sin, live)
    tl.store(low + HALF, y * cos + x * sin, live)


def vision_rotary(
    qkv: torch.Tensor,
    cos_sin: torch.Tensor,
    q_gain: torch.Tensor | None = None,
    k_gain: torch.Tensor | None = None,
    eps: float = 0.0,
) -> None:
    """Rotates q and k in place, in fp32. Lane i of a head pairs with lane i + head_size / 2.

    `qkv` is (rows, 3, heads, head_size). `cos_sin` is fp32, (rows, 2, head_size / 2).
    With both gains, each head of q and k first goes through an RMSNorm.
    """
    require_packed(qkv, cos_sin)
    rows, _, heads, size = qkv.shape
    if q_gain is not None:
        require("q_gain", q_gain, (size,))
        require("k_gain", k_gain, (size,))
    if not (rows and uses_triton(qkv)):
        return vision_rotary_twin(qkv, cos_sin, q_gain, k_gain, eps)
    half = size // 2
    lanes = math.gcd(half, 8) if q_gain is None else triton.next_power_of_2(half)
    vectors = _THREADS // max(1, lanes // 8)
    grid = (triton.cdiv(rows * 2 * heads * triton.cdiv(half, lanes), vectors),)
    vision_rotary_kernel[grid](qkv, cos_sin, q_gain, k_gain, rows, eps, heads, half, lanes, vectors)


def require_packed(qkv: torch.Tensor, cos_sin: torch.Tensor) -> None:
    require("cos_sin", cos_sin, ("rows", 2, "half a head"), [torch.float32])
    require("qkv", qkv, (len(cos_sin), 3, "heads", 2 * cos_sin.shape[2]))


def vision_rotary_twin(
    qkv: torch.Tensor,
    cos_sin: torch.Tensor,
    q_gain: torch.Tensor | None = None,
    k_gain: torch.Tensor | None = None,
    eps: float = 0.0,
) -> None:
    both = qkv[:, :2].float()
    if q_gain is not None and k_gain is not None:
        gains = torch.stack((q_gain, k_gain))[:, None]
        both = functional.rms_norm(both, q_gain.shape, eps=eps) * gains
    cos, sin = cos_sin[:, :, None, None].unbind(1)
    x, y = both.chunk(2, dim=-1)
    qkv[:, :2] = torch.cat((x * cos - y * sin, y * cos + x * sin), dim=-1)


def packed(draw: Draw, rows: int, heads: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    angles = draw(rows, size // 2).float()
    return draw(rows, 3, heads, size), torch.stack((angles.cos(), angles.sin()), dim=1)


def sample(draw: Draw, heads: int, size: int, normed: bool) -> Sample:
    given = *packed(draw, ROWS, heads, size), *((draw(size), draw(size), 0.1) if normed else ())
    return Sample("vision rotary", vision_rotary, vision_rotary_twin, given, FP32_ERROR)
