"""Launch settings of the add-and-norm kernel."""

import torch
import triton

from sglang_mm_resident.kernels._add_norm.kernel import add_norm_kernel

TILE, WARPS = 2048, 2


def launch(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    offset: torch.Tensor | None,
) -> torch.Tensor:
    rows, width = residual.shape
    lanes = triton.next_power_of_2(width)
    tile_rows = max(1, TILE // lanes)
    out = torch.empty_like(residual)
    add_norm_kernel[(triton.cdiv(rows, tile_rows),)](
        *(residual, update, offset, weight, bias, out, rows, eps, width, lanes, tile_rows),
        num_warps=WARPS * max(1, lanes // TILE),
    )
    return out
