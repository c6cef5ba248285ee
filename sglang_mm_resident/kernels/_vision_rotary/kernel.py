"""Rotates q and k. The work is one flat run of short vectors, so no lane is padding."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def vision_rotary_kernel(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    LANES: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    PER_HEAD: tl.constexpr = HALF // LANES
    PER_ROW: tl.constexpr = 2 * HEADS * PER_HEAD
    # One 64-bit division a program; the vectors count from the start of its first row.
    first = tl.program_id(0).to(tl.int64) * VECTORS
    first_row = first // PER_ROW
    vector = (first % PER_ROW).to(tl.int32) + tl.arange(0, VECTORS)
    row, head = vector // PER_ROW, vector % PER_ROW // PER_HEAD
    lane = (vector % PER_HEAD * LANES)[:, None] + tl.arange(0, LANES)[None, :]
    live = (row < rows - first_row.to(tl.int32))[:, None]

    low = qkv + first_row * (6 * HEADS * HALF)
    low += ((row * 3 * HEADS + head) * (2 * HALF))[:, None] + lane
    turn = cos_sin + first_row * (2 * HALF) + ((row * (2 * HALF))[:, None] + lane)
    x, y = tl.load(low, live).to(tl.float32), tl.load(low + HALF, live).to(tl.float32)
    cos, sin = tl.load(turn, live), tl.load(turn + HALF, live)
    tl.store(low, x * cos - y * sin, live)
    tl.store(low + HALF, y * cos + x * sin, live)
