"""Sends arrays to the device in one copy that the host does not wait for."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

# Triton compiles again for a pointer that is not a multiple of this.
_ALIGNMENT = 16


def upload(
    arrays: Sequence[np.ndarray], device: torch.device, into: torch.Tensor | None = None
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The bytes on the device, at the start of `into` if that is given, and each array's view."""
    padded = (-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays[:-1])
    starts = [0, *itertools.accumulate(padded)]
    size = starts[-1] + arrays[-1].nbytes
    # A fresh buffer each time: torch's pinned allocator reuses it only after the copy has run.
    staged = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type != "cpu")
    host, placed = staged.numpy(), list(zip(starts, arrays, strict=True))
    for start, array in placed:  # torch would wake its thread pool to copy
        np.ndarray(array.shape, array.dtype, host, start)[...] = array
    if into is None:
        sent = staged.to(device, non_blocking=True)
    else:
        sent = into[:size].copy_(staged, non_blocking=True)
    return sent, [
        sent[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for start, array in placed
    ]
