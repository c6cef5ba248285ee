"""A persistent matrix product for Hopper, fed by tensor descriptors, which pad edges with zeros."""

import triton
import triton.language as tl

from sglang_mm_resident.kernels._dot import dot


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
            gate += tl.load(bias + lane, lane < WIDTH, 0.0).to(tl.float32)
            value = gate * (value + tl.load(bias + WIDTH + lane, lane < WIDTH, 0.0).to(tl.float32))
        else:
            value = total + tl.load(bias + lane, lane < WIDTH, 0.0).to(tl.float32)
            gate = 1.702 * value
        out.store([row, column], (value / (1 + tl.exp(-gate))).to(out.dtype))
