"""A residual add and the LayerNorm or RMSNorm that follows it, in one pass over whole rows."""

import torch
import triton
import triton.language as tl
from torch.nn import functional

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._checks import require
from sglang_mm_resident.kernels._samples import FP32_ERROR, ROWS, Draw, Sample

_TILE, _WARPS = 2048, 2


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


def add_norm(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    offset: torch.Tensor | None = None,
) -> torch.Tensor:
    """Adds `update` to `residual` in place, and returns the norm of the unrounded sum.

    Both are (rows, width). With a bias the norm is LayerNorm; without one, RMSNorm.
    `offset` is added to every row for the norm alone, and is not stored.
    """
    require("residual", residual, ("rows", "width"))
    rows, width = residual.shape
    if update is not None:
        require("update", update, (rows, width))
    for name, vector in (("weight", weight), ("bias", bias), ("offset", offset)):
        if vector is not None:
            require(name, vector, (width,))
    if not uses_triton(residual):
        return add_norm_twin(residual, update, weight, bias, eps, offset)
    lanes = triton.next_power_of_2(width)
    tile_rows = max(1, _TILE // lanes)
    out = torch.empty_like(residual)
    add_norm_kernel[(triton.cdiv(rows, tile_rows),)](
        *(residual, update, offset, weight, bias, out, rows, eps, width, lanes, tile_rows),
        num_warps=_WARPS * max(1, lanes // _TILE),
    )
    return out


def add_norm_twin(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    offset: torch.Tensor | None = None,
) -> torch.Tensor:
    x = residual.float()
    if update is not None:
        x = x + update
        residual.copy_(x)
    if offset is not None:
        x = x + offset
    if bias is None:
        x = functional.rms_norm(x, weight.shape, weight.float(), eps)
    else:
        x = functional.layer_norm(x, weight.shape, weight.float(), bias.float(), eps)
    return x.to(residual.dtype)


def samples(draw: Draw, like: torch.Tensor, centres: bool) -> list[Sample]:
    """With an update, an offset and neither, for a norm whose weight is `like`."""
    width, found = len(like), []
    weight, bias = draw(2, width).to(like.dtype)
    for update, offset in ((None, None), (draw(ROWS, width), None), (None, draw(width).float())):
        given = draw(ROWS, width) + 1, update, weight, bias if centres else None, 0.1, offset
        found.append(Sample("add and norm", add_norm, add_norm_twin, given, FP32_ERROR))
    return found
