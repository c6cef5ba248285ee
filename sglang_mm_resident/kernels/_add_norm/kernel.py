"""Adds and normalises whole rows in one pass."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def add_norm_kernel(
    residual: tl.tensor,
    update: tl.tensor,
    offset: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    live = (row < rows) & (lane < WIDTH)
    at = row * WIDTH + lane
    x = tl.load(residual + at, live, 0.0).to(tl.float32)
    if update is not None:
        x += tl.load(update + at, live, 0.0).to(tl.float32)
        tl.store(residual + at, x, live)
    if offset is not None:
        x += tl.load(offset + lane, lane < WIDTH, 0.0)
    if bias is not None:
        x = tl.where(live, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    x *= tl.load(weight + lane, lane < WIDTH).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + lane, lane < WIDTH).to(tl.float32)
    tl.store(out + at, x, live)
