"""MRoPE positions: a token's index plus its request's delta, on three axes."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._checks import INTEGERS, apart, require
from sglang_mm_resident.kernels._samples import Draw, Sample

_BLOCK = 512
# Batch sizes and slices change every step, so nothing here may specialise on them.
_POINTERS = ["out", "indices", "slots", "deltas"]
_SIZES = ["axis_stride", "num_tokens", "num_slots"]


@triton.jit
def _store_with_delta(out, axis_stride, tokens, live, index, slot, deltas, num_slots):  # type: ignore[no-untyped-def]
    delta = tl.load(deltas + slot, mask=live & (slot >= 0) & (slot < num_slots), other=0)
    position = index.to(tl.int64) + delta
    for axis in tl.static_range(3):
        tl.store(out + axis * axis_stride.to(tl.int64) + tokens, position, mask=live)


@triton.jit(do_not_specialize=[*_SIZES, "width", "back"], do_not_specialize_on_alignment=_POINTERS)
def uniform_kernel(  # type: ignore[no-untyped-def]
    out, axis_stride, indices, num_tokens, slots, deltas, num_slots, width, back,
    BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = tokens < num_tokens
    index = tl.maximum(tl.load(indices + tokens, mask=live, other=0) - back, 0)
    slot = tl.load(slots + tokens // width, mask=live, other=0)
    _store_with_delta(out, axis_stride, tokens, live, index, slot, deltas, num_slots)


@triton.jit(
    do_not_specialize=[*_SIZES, "num_rows"],
    do_not_specialize_on_alignment=[*_POINTERS, "starts", "lengths"],
)
def ragged_kernel(  # type: ignore[no-untyped-def]
    out, axis_stride, indices, num_tokens, slots, deltas, num_slots, starts, lengths, num_rows,
    BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = tokens < num_tokens
    # Bisect for the last row that starts at or before each token.
    row = tl.zeros((BLOCK,), tl.int32)
    span = num_rows
    while span > 1:
        half = span // 2
        row = tl.where(tl.load(starts + row + half) <= tokens, row + half, row)
        span -= half
    owned = tokens < tl.load(starts + row) + tl.load(lengths + row)
    slot = tl.load(slots + row, mask=owned, other=-1)
    index = tl.load(indices + tokens, mask=live, other=0)
    _store_with_delta(out, axis_stride, tokens, live, index, slot, deltas, num_slots)


def decode_positions(
    seq_lens: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the (3, B) int64 positions `seq_lens - 1 + deltas[slots]` of a decode step.

    `seq_lens` and `slots` are (B,), int32 or int64; `deltas` is (slots,), int64. A padding row of
    length 0 counts as length 1. `out` may be the first columns of a wider buffer.
    """
    require("deltas", deltas, ("slots",), [torch.int64], strided=1)
    require("seq_lens", seq_lens, ("rows",), INTEGERS, deltas.device, strided=1)
    require("slots", slots, seq_lens.shape, INTEGERS, deltas.device, strided=1)
    if out is not None:
        require("out", out, (3, len(slots)), [torch.int64], deltas.device, strided=1)
        given = {"out": out, "seq_lens": seq_lens, "slots": slots, "deltas": deltas}
        apart(given, written=["out"])(*given.values())
    return uniform(seq_lens, slots, deltas, 1, out)


def uniform(
    indices: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    back: int = 0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """For tokens that are split evenly over the rows. Each lies `back` before its index."""
    if not uses_triton(deltas):
        positions = uniform_twin(indices, slots, deltas, back)
        return positions if out is None else out.copy_(positions)
    width = indices.numel() // max(slots.numel(), 1)
    return _launch(uniform_kernel, out, indices, slots, deltas, width, back)


def ragged(
    indices: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    starts: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    """Row r owns `lengths[r]` tokens from `starts[r]`; padding after the last row gets delta 0."""
    if not uses_triton(deltas):
        return ragged_twin(indices, slots, deltas, starts, lengths)
    rows = starts.int().contiguous(), lengths.int().contiguous(), slots.numel()
    return _launch(ragged_kernel, None, indices, slots, deltas, *rows)


def _launch(kernel: Any, out: torch.Tensor | None, *given: Any) -> torch.Tensor:
    indices, slots, deltas = (tensor.contiguous() for tensor in given[:3])
    count = indices.numel()
    if out is None:
        out = deltas.new_empty((3, count))
    if count:
        sources = indices, count, slots, deltas, deltas.numel(), *given[3:]
        kernel[(triton.cdiv(count, _BLOCK),)](out, out.stride(0), *sources, BLOCK=_BLOCK)
    return out


def uniform_twin(
    indices: torch.Tensor, slots: torch.Tensor, deltas: torch.Tensor, back: int = 0
) -> torch.Tensor:
    each = deltas.index_select(0, slots).repeat_interleave(len(indices) // max(len(slots), 1))
    # Repeated, and not expanded: EAGLE adds to it in place.
    return each.add_((indices - back).clamp_min(0)).repeat(3, 1)


def ragged_twin(indices: torch.Tensor, *rows: torch.Tensor) -> torch.Tensor:
    """Steps up by each row's delta at its start and down at its end, and sums the steps."""
    slots, deltas, starts, lengths = rows
    row_deltas, steps = deltas.index_select(0, slots), deltas.new_zeros(len(indices) + 1)
    steps.index_add_(0, starts, row_deltas).index_add_(0, starts + lengths, -row_deltas)
    return steps[:-1].cumsum_(0).add_(indices).repeat(3, 1)


def samples(draw: Draw) -> Iterator[Sample]:
    deltas = (200 * draw(9)).long()
    lengths = deltas.new_tensor([1, 700, 2, 33, 4], dtype=torch.int32)
    rows = lengths.cumsum(0, dtype=torch.int32) - lengths, lengths
    for index_type, slot_type in itertools.product(INTEGERS, repeat=2):
        indices = (3000 * draw(750).abs()).to(index_type)
        given = indices, deltas.new_tensor([3, 8, 0, 5, 1], dtype=slot_type), deltas
        yield Sample("position", uniform, uniform_twin, (*given, 1), 0)
        yield Sample("position", ragged, ragged_twin, (*given, *rows), 0)
