"""SiLU-multiply + FP8 on the rows of a Triton MoE runner: one row for each token and expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sglang_mm_resident.kernels._chip import Chip, chip_of
from sglang_mm_resident.kernels._silu_fp8 import twin as masked_twin
from sglang_mm_resident.kernels._silu_fp8.kernel import activate
from sglang_mm_resident.kernels._silu_fp8.spec import (
    LARGEST_CODE,
    SMALLEST_PEAK,
    Quantisation,
    Quantised,
)

CODE_DTYPE = torch.float8_e4m3fn
_TILE = 2048  # elements


class Routing(NamedTuple):
    """Which rows are live; by default, all. The tensors are contiguous and int32."""

    # The expert of each `rows_an_expert` rows in turn, or -1 if another rank has it.
    experts: torch.Tensor | None = None
    rows_an_expert: int = 1
    # For rows sorted by expert and padded: live are those of the first `length[0]` whose
    # `sources` entry is below `padding`.
    sources: torch.Tensor | None = None
    length: torch.Tensor | None = None
    padding: int = 0


# These arguments change with the token count, so Triton must not compile a variant for each.
@triton.jit(
    do_not_specialize=["rows", "rows_an_expert", "padding"],
    do_not_specialize_on_alignment=["experts", "sources", "length"],
)
def routed_silu_fp8_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.int32,
    experts: tl.tensor,
    rows_an_expert: tl.int32,
    sources: tl.tensor,
    length: tl.tensor,
    padding: tl.int32,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    LARGEST: tl.constexpr,
    SMALLEST: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """The groups of all rows form one list, so no width leaves lanes idle."""
    group = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = group // GROUPS
    live = row < rows
    # The product before this kernel has read the routing, so it is complete before the wait.
    if sources is not None:
        live &= row < tl.load(length)
        live &= tl.load(sources + row, live, padding) < padding
    busy = True
    if experts is not None:
        live &= tl.load(experts + row // rows_an_expert, live, -1) >= 0
        busy = tl.max(live.to(tl.int32)) > 0
    if EARLY_LAUNCH:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if busy:
        lane = tl.arange(0, GROUP_SIZE)
        gates = x + (group.to(tl.int64) + row * GROUPS)[:, None] * GROUP_SIZE + lane
        gate = tl.load(gates, live[:, None]).to(tl.float32)
        up = tl.load(gates + GROUPS * GROUP_SIZE, live[:, None]).to(tl.float32)
        values = activate(gate, up, None, None, False)
        scale = tl.maximum(tl.max(tl.abs(values), axis=1), SMALLEST) * (1.0 / LARGEST)
        scaled = (values * (1.0 / scale)[:, None]).to(codes.dtype.element_ty)
        tl.store(codes + group.to(tl.int64)[:, None] * GROUP_SIZE + lane, scaled, live[:, None])
        tl.store(scales + group, scale, live)


def empty_outputs(x: torch.Tensor, group_size: int) -> Quantised:
    rows, hidden = len(x), x.shape[1] // 2
    codes = x.new_empty((rows, hidden), dtype=CODE_DTYPE)
    return codes, x.new_empty((rows, hidden // group_size), dtype=torch.float32)


def launch(
    x: torch.Tensor,
    routing: Routing,
    codes: torch.Tensor,
    scales: torch.Tensor,
    chip: Chip | None = None,
) -> None:
    """`x` is (rows, 2H) and contiguous, gate then up. Dead rows' outputs are left as they were.

    The kernel just before this one on the stream may write `x`, but not `routing`.
    """
    chip = chip or chip_of(x.device)
    rows, groups = scales.shape
    group_size = codes.shape[1] // groups
    block = _TILE // group_size
    routed_silu_fp8_kernel[(-(-rows * groups // block),)](
        x,
        codes,
        scales,
        rows,
        *routing,
        groups,
        group_size,
        LARGEST_CODE[CODE_DTYPE],
        SMALLEST_PEAK,
        block,
        chip.early_launch,
        **({"launch_pdl": True} if chip.early_launch else {}),
    )


def twin(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
    """Computes every row."""
    every = torch.full((1,), len(x), device=x.device)
    spec = Quantisation(codes.shape[1] // scales.shape[1])
    masked_twin.twin(x[None], every, codes[None], scales[None], spec)
