"""The first layer of an MLP, with its activation applied before the result is stored.

A persistent matrix product for Hopper, fed by tensor descriptors, which pad edges with zeros.
"""

import torch
import triton
import triton.language as tl
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._checks import require
from sglang_mm_resident.kernels._dot import dot
from sglang_mm_resident.kernels._samples import FP32_ERROR, ROWS, Draw, Sample

# Chosen on an H200.
_ROWS, _COLUMNS, _STEP, _BAND, _WARPS, _STAGES = 128, 256, 64, 8, 8, 3


@triton.jit(do_not_specialize=["rows"])
def linear_activation_kernel(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    bias: tl.tensor,
    out: tl.tensor_descriptor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """`weight` is (2, WIDTH, DEPTH) for SwiGLU, and (1, WIDTH, DEPTH) for QuickGELU."""
    ROWS: tl.constexpr = x.block_shape[0]
    STEP: tl.constexpr = x.block_shape[1]
    PARTS: tl.constexpr = weight.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[1]
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    down = tl.cdiv(rows, ROWS)
    for tile in tl.range(tl.program_id(0), down * ACROSS, PROGRAMS, flatten=True):
        # Tiles run down a band of rows first, so that those in flight share what is in L2.
        band, inside = tile // (BAND * ACROSS), tile % (BAND * ACROSS)
        height = min(down - band * BAND, BAND)
        row, column = (band * BAND + inside % height) * ROWS, inside // height * COLUMNS
        # The gate's and the value's columns are one wide product, which is a quarter faster.
        total = tl.zeros((ROWS, PARTS * COLUMNS), tl.float32)
        for step in range((DEPTH + STEP - 1) // STEP):
            weights = weight.load([0, column, step * STEP]).reshape(PARTS * COLUMNS, STEP)
            total = dot(x.load([row, step * STEP]), weights.T, total)
        lane = column + tl.arange(0, COLUMNS)[None, :]
        if PARTS == 2:
            gate, value = total.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
            if bias is not None:
                gate += tl.load(bias + lane, lane < WIDTH, 0.0).to(tl.float32)
                value += tl.load(bias + WIDTH + lane, lane < WIDTH, 0.0).to(tl.float32)
            value *= gate
        else:
            value = total
            if bias is not None:
                value += tl.load(bias + lane, lane < WIDTH, 0.0).to(tl.float32)
            gate = 1.702 * value
        out.store([row, column], (value / (1 + tl.exp(-gate))).to(out.dtype))


def supports(weight: torch.Tensor, gated: bool) -> bool:
    """The tiles fit Hopper in 16 bits. A descriptor needs rows that are multiples of 16 bytes."""
    if weight.is_cuda:
        hopper = torch.cuda.get_device_capability(weight.device)[0] == 9 and not torch.version.hip
        if not hopper or weight.itemsize != 2:
            return False
    return _aligned(weight, gated)


def _aligned(weight: torch.Tensor, gated: bool) -> bool:
    outputs, inputs = weight.shape
    return weight.is_contiguous() and not (outputs % (16 if gated else 8) or inputs % 8)


def linear_activation(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool
) -> torch.Tensor:
    """QuickGELU of `x @ weight.T + bias`; or, if `gated`, SiLU of its left half times its right."""
    if weight.dim() != 2 or not _aligned(weight, gated):
        raise ValueError(f"weight must be contiguous, with widths that 8 divides: {weight.shape}")
    rows, depth, parts = len(x), weight.shape[1], 1 + gated
    require("x", x, (rows, depth), [weight.dtype])
    if bias is not None:
        require("bias", bias, (len(weight),))
    if not uses_triton(x):
        return linear_activation_twin(x, weight, bias, gated)
    width, columns = len(weight) // parts, _COLUMNS // parts
    out = x.new_empty(rows, width)
    programs = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    tiles = triton.cdiv(rows, _ROWS) * triton.cdiv(width, columns)
    linear_activation_kernel[(min(programs, tiles),)](
        TensorDescriptor.from_tensor(x, [_ROWS, _STEP]),
        TensorDescriptor.from_tensor(weight.view(parts, width, depth), [parts, columns, _STEP]),
        bias,
        TensorDescriptor.from_tensor(out, [_ROWS, columns]),
        *(rows, width, depth, programs, _BAND),
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    return out


def linear_activation_twin(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool
) -> torch.Tensor:
    y = functional.linear(x.float(), weight.float(), None if bias is None else bias.float())
    if gated:
        gate, value = y.chunk(2, dim=1)
        return (functional.silu(gate) * value).to(x.dtype)
    return (y * torch.sigmoid(1.702 * y)).to(x.dtype)


def sample(draw: Draw, outputs: int, width: int, biased: bool, gated: bool) -> Sample:
    bias = draw(outputs) if biased else None
    given = draw(ROWS, width), draw(outputs, width) / width**0.5, bias, gated
    return Sample("MLP", linear_activation, linear_activation_twin, given, 10 * FP32_ERROR)
