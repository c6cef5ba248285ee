"""One program holds a whole window, so q and k are rotated as they are read and never stored.

Triton's tiles are powers of two. A head of 80 is read as 64 + 16 lanes, and a half as 32 + 16.
"""

import triton
import triton.language as tl

from sglang_mm_resident.kernels._dot import dot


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
