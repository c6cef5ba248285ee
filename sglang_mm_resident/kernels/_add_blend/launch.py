"""Launch settings of the add-and-blend kernel."""

import torch
import triton

from sglang_mm_resident.kernels._add_blend.kernel import add_blend_kernel

WARPS = 4


def launch(x: torch.Tensor, table: torch.Tensor, picks: torch.Tensor, shares: torch.Tensor) -> None:
    rows, width = x.shape
    sizes = width, triton.next_power_of_2(width), picks.shape[1]
    add_blend_kernel[(rows,)](x, table, picks, shares, *sizes, num_warps=WARPS)
