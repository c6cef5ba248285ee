"""Adds to each row a weighted sum of a table's rows: interpolated position embeddings.

One program a row. The table is small enough to stay in L2.
"""

import torch
import triton
import triton.language as tl
from torch.nn import functional

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._checks import require
from sglang_mm_resident.kernels._samples import FP32_ERROR, ROWS, Draw, Sample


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


def add_blend(
    x: torch.Tensor, table: torch.Tensor, picks: torch.Tensor, shares: torch.Tensor
) -> None:
    """`x[i] += shares[i] @ table[picks[i]]`, in fp32. Every pick must be a row of the table."""
    require("x", x, ("rows", "width"))
    (rows, width), count = x.shape, picks.shape[-1]
    require("table", table, ("entries", width))
    require("picks", picks, (rows, count), [torch.int32])
    require("shares", shares, (rows, count), [torch.float32])
    if not uses_triton(x):
        return add_blend_twin(x, table, picks, shares)
    add_blend_kernel[(rows,)](x, table, picks, shares, width, triton.next_power_of_2(width), count)


def add_blend_twin(
    x: torch.Tensor, table: torch.Tensor, picks: torch.Tensor, shares: torch.Tensor
) -> None:
    blend = functional.embedding_bag(picks, table.float(), mode="sum", per_sample_weights=shares)
    x.copy_(blend + x)


def sample(draw: Draw, width: int, count: int) -> Sample:
    picks = torch.arange(count * ROWS, dtype=torch.int32, device="cpu").view(-1, count) % 7
    given = draw(ROWS, width), draw(7, width), picks, draw(ROWS, count).float()
    return Sample("position embedding", add_blend, add_blend_twin, given, FP32_ERROR)
