"""The position kernels: for rows of equal length, and for rows of any length."""

import triton
import triton.language as tl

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
