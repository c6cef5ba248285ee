"""Builds a decode step's inputs on the device, from a run's plan and the last tokens."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._samples import Sample

NEVER = 2**31 - 1  # as `save_every`
_BLOCK = 256


class StepInputs(NamedTuple):
    """Each has a column for every row. Any further columns are a graph's padding, and stay."""

    input_ids: torch.Tensor
    positions: torch.Tensor
    axes: torch.Tensor  # the three of MRoPE
    lengths: torch.Tensor
    key_counts: torch.Tensor  # the lengths again, in int32
    writes: torch.Tensor  # the cache slot of the new key; 0 is nobody's
    saves: torch.Tensor  # whether linear layers save their state

    @classmethod
    def blank(cls, rows: int, device: torch.device | str) -> "StepInputs":
        ids, positions, lengths, writes = torch.zeros(4, rows, dtype=torch.int64, device=device)
        counts, saves = (ids.new_zeros(rows, dtype=kind) for kind in (torch.int32, torch.bool))
        return cls(ids, positions, ids.new_zeros(3, rows), lengths, counts, writes, saves)


@triton.jit(
    do_not_specialize=["step", "save_every", "rows", "axis_stride"],
    do_not_specialize_on_alignment=["plan", "tokens", "cache_slots", "deltas", *StepInputs._fields],
)
def advance_kernel(  # type: ignore[no-untyped-def]
    plan, tokens, cache_slots, deltas, step, save_every,
    input_ids, positions, axes, lengths, key_counts, writes, saves,
    rows, axis_stride, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    real = row < rows
    count = tl.load(plan + 2 * rows + row, real, 0)
    busy = real & (step < count)
    length = tl.load(plan + rows + row, real, 0) + tl.minimum(count, step + 1)
    delta = tl.load(deltas + tl.load(plan + row, real, 0), real, 0)
    write = tl.load(cache_slots + tl.load(plan + 3 * rows + row, busy, 0) + step, busy, 0)
    tl.store(input_ids + row, tl.load(tokens + row, real, 0), real)
    tl.store(positions + row, length - 1, real)
    for axis in tl.static_range(3):
        tl.store(axes + axis * axis_stride + row, length - 1 + delta, real)
    tl.store(lengths + row, length, real)
    tl.store(key_counts + row, length.to(tl.int32), real)
    tl.store(writes + row, write, real)
    tl.store(saves + row, busy & (length % save_every == 0), real)


def advance(
    plan: torch.Tensor,
    tokens: torch.Tensor,
    cache_slots: torch.Tensor,
    deltas: torch.Tensor,
    step: int,
    save_every: int,
    *inputs: torch.Tensor,
) -> None:
    """`plan` is (4, rows): request slots, lengths, counts of steps, first of `cache_slots`."""
    given: tuple[Any, ...] = plan, tokens, cache_slots, deltas, step, save_every, *inputs
    if not uses_triton(plan):
        return advance_twin(*given)
    rows, axis_stride = plan.shape[1], StepInputs(*inputs).axes.stride(0)
    advance_kernel[(triton.cdiv(rows, _BLOCK),)](*given, rows, axis_stride, _BLOCK)


def advance_twin(
    plan: torch.Tensor,
    tokens: torch.Tensor,
    cache_slots: torch.Tensor,
    deltas: torch.Tensor,
    step: int,
    save_every: int,
    *inputs: torch.Tensor,
) -> None:
    slots, starts, counts, firsts = plan
    busy, lengths = step < counts, starts + counts.clamp(max=step + 1)
    writes = cache_slots[(firsts + step) * busy] * busy
    saves = busy & (lengths % save_every == 0)
    values = tokens, lengths - 1, lengths - 1 + deltas[slots], lengths, lengths, writes, saves
    for buffer, value in zip(inputs, values, strict=True):
        buffer[..., : len(slots)] = value


def sample() -> Sample:
    """At its second step, one row saves its state, one is idle, and a fourth is padding."""
    plan = torch.tensor([[2, 1, 3], [62, 9, 40], [3, 1, 2], [0, 3, 4]], device="cpu")
    sources = plan, plan[1] + 7, torch.arange(11, 17, device="cpu"), plan.new_tensor([0, -5, 3, 0])
    given = *sources, 1, 64, *StepInputs.blank(4, "cpu")
    return Sample("decode inputs", advance, advance_twin, given, 0)
