"""One program a row. The table is small enough to stay in L2."""

import triton
import triton.language as tl


@triton.jit
def add_blend_kernel(
    x: tl.tensor,
    table: tl.tensor,
    picks: tl.tensor,
    shares: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    PICKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, LANES)
    live = lane < WIDTH
    total = tl.load(x + row * WIDTH + lane, live).to(tl.float32)
    for pick in tl.static_range(PICKS):
        picked = table + tl.load(picks + row * PICKS + pick).to(tl.int64) * WIDTH
        total += tl.load(shares + row * PICKS + pick) * tl.load(picked + lane, live).to(tl.float32)
    tl.store(x + row * WIDTH + lane, total, live)
