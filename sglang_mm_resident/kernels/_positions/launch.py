"""Launches the position kernels."""

import torch
import triton

from sglang_mm_resident.kernels._positions.kernel import ragged_kernel, uniform_kernel

_BLOCK = 512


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


def decode(
    seq_lens: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    return _launch(uniform_kernel, out, seq_lens, slots, deltas, 1, 1)


def uniform(indices: torch.Tensor, slots: torch.Tensor, deltas: torch.Tensor) -> torch.Tensor:
    """Positions of tokens that are split evenly over the rows, as in a speculative step."""
    width = indices.numel() // max(slots.numel(), 1)
    return _launch(uniform_kernel, None, indices, slots, deltas, width, 0)


def ragged(
    indices: torch.Tensor,
    slots: torch.Tensor,
    deltas: torch.Tensor,
    starts: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    """Row r owns `lengths[r]` tokens from `starts[r]`; padding after the last row gets delta 0."""
    rows = starts.int().contiguous(), lengths.int().contiguous(), slots.numel()
    return _launch(ragged_kernel, None, indices, slots, deltas, *rows)
