"""MRoPE positions from the delta pool: a token's index plus its request's delta, on three axes."""

import functools

import torch
import triton
import triton.language as tl

from sglang_mm_resident.kernels._backend import uses_triton

INDEX_DTYPES = (torch.int64, torch.int32)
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
def _uniform_kernel(  # type: ignore[no-untyped-def]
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
def _ragged_kernel(  # type: ignore[no-untyped-def]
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


def _launch(
    kernel: triton.JITFunction,
    out: torch.Tensor | None,
    indices: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    *rest: torch.Tensor | int,
) -> torch.Tensor:
    count = indices.numel()
    if out is None:
        out = deltas.new_empty((3, count))
    if count:
        kernel[((count + _BLOCK - 1) // _BLOCK,)](
            out, out.stride(0), indices.contiguous(), count, slots.contiguous(),
            deltas.contiguous(), deltas.numel(), *rest, BLOCK=_BLOCK,
        )  # fmt: skip
    return out


@functools.cache
def _minus_one_per_axis(device: torch.device) -> torch.Tensor:
    """Adding this column also broadcasts to three real rows, which saves an op."""
    return torch.full((3, 1), -1, dtype=torch.int64, device=device)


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
    for name, tensor in (("seq_lens", seq_lens), ("slots", slots), ("deltas", deltas)):
        allowed = INDEX_DTYPES[:1] if name == "deltas" else INDEX_DTYPES
        if tensor.ndim != 1 or tensor.dtype not in allowed:
            raise ValueError(
                f"{name} must be 1-D and {' or '.join(map(str, allowed))}, "
                f"got {tuple(tensor.shape)} {tensor.dtype}"
            )
        if tensor.device != deltas.device:
            raise ValueError(f"{name} is on {tensor.device} but deltas is on {deltas.device}")
    rows = seq_lens.numel()
    if slots.numel() != rows:
        raise ValueError(f"slots has {slots.numel()} rows but seq_lens has {rows}")
    if out is not None:
        if (out.shape, out.dtype, out.device) != ((3, rows), torch.int64, deltas.device):
            raise ValueError(
                f"out must be (3, {rows}) torch.int64 on {deltas.device}, "
                f"got {tuple(out.shape)} {out.dtype} on {out.device}"
            )
        if (rows > 1 and out.stride(1) != 1) or out.stride(0) < rows:
            raise ValueError(f"out must have three separate dense rows, got strides {out.stride()}")
    decode = decode_triton if uses_triton(deltas) else decode_torch
    return decode(seq_lens, slots, deltas, out)


def decode_triton(
    seq_lens: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    return _launch(_uniform_kernel, out, seq_lens, slots, deltas, 1, 1)


def decode_torch(
    seq_lens: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    next_positions = deltas.index_select(0, slots).add_(seq_lens.clamp_min(1))
    return torch.add(next_positions, _minus_one_per_axis(deltas.device), out=out)


def uniform_triton(
    indices: torch.Tensor, slots: torch.Tensor, deltas: torch.Tensor
) -> torch.Tensor:
    """Positions of tokens that are split evenly over the rows, as in a speculative step."""
    width = indices.numel() // max(slots.numel(), 1)
    return _launch(_uniform_kernel, None, indices, slots, deltas, width, 0)


def uniform_torch(indices: torch.Tensor, slots: torch.Tensor, deltas: torch.Tensor) -> torch.Tensor:
    rows = slots.numel()
    by_row = indices.view(rows, indices.numel() // max(rows, 1))
    return on_three_axes((by_row + deltas.index_select(0, slots).unsqueeze(1)).view(-1))


def tail_torch(indices: torch.Tensor, slots: torch.Tensor, deltas: torch.Tensor) -> torch.Tensor:
    """`uniform_torch` for one token a row. The result is only concatenated, so a view will do."""
    return deltas.index_select(0, slots).add_(indices).expand(3, -1)


def ragged_triton(
    indices: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    starts: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    """Row r owns `lengths[r]` tokens from `starts[r]`; padding after the last row gets delta 0."""
    rows = starts.int().contiguous(), lengths.int().contiguous(), slots.numel()
    return _launch(_ragged_kernel, None, indices, slots, deltas, *rows)


def ragged_torch(
    indices: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    starts: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    # Step up by each row's delta at its start and down at its end; a running sum fills between.
    row_deltas = deltas.index_select(0, slots)
    steps = deltas.new_zeros(indices.numel() + 1)
    steps.index_add_(0, starts, row_deltas).index_add_(0, starts + lengths, row_deltas.neg_())
    return on_three_axes(steps[:-1].cumsum_(0).add_(indices))


def on_three_axes(positions: torch.Tensor) -> torch.Tensor:
    """A real (3, T) tensor, not an expanded one: EAGLE adds to it in place."""
    return torch.stack((positions, positions, positions))
