"""A vision tower's tables on the device, cached by grid. None depends on the weights."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import torch

from sglang_mm_resident._state.frame_layout import Frames, Geometry, Room, lay_out

CACHE_BYTES = 32 << 20
# Triton compiles again for a pointer that is not a multiple of 16 bytes.
_ALIGNMENT = 4


class Tables(NamedTuple):
    """Views of one int32 buffer, so that one copy moves them all. Rows are in window order."""

    buffer: torch.Tensor
    longest_frame: int
    source: torch.Tensor  # the input patch that each row takes
    restore: torch.Tensor  # where each of the input's cells went
    places: torch.Tensor  # each row's (y, x)
    frame_bounds: torch.Tensor
    window_bounds: torch.Tensor
    corners: torch.Tensor  # the four learned positions around each row
    shares: torch.Tensor  # their bilinear weights, as the bits of fp32

    def moved_to(self, buffer: torch.Tensor) -> "Tables":
        """The same views of another buffer of this size."""
        start = buffer.storage_offset() - self.buffer.storage_offset()
        views = (
            buffer.as_strided(v.shape, v.stride(), start + v.storage_offset()) for v in self[2:]
        )
        return Tables(buffer, self.longest_frame, *views)


def build(geometry: Geometry, frames: Frames, room: Room | None, device: torch.device) -> Tables:
    columns = lay_out(geometry, frames, room)
    sizes = [-(-column.size // _ALIGNMENT) * _ALIGNMENT for column in columns]
    # Torch keeps a pinned block from reuse until the copy has read it.
    host = torch.empty(sum(sizes), dtype=torch.int32, device="cpu", pin_memory=device.type != "cpu")
    starts = np.cumsum([0, *sizes[:-1]]).tolist()
    for start, column in zip(starts, columns, strict=True):
        host.numpy()[start : start + column.size] = column.ravel()
    buffer = host.to(device, non_blocking=True)
    views = (buffer[s : s + c.size].view(c.shape) for s, c in zip(starts, columns, strict=True))
    return Tables(buffer, max(height * width for height, width in frames), *views)


class TableCache:
    """The most recently used tables, up to `CACHE_BYTES`."""

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self._geometry, self._device = geometry, device
        self._tables: OrderedDict[tuple[Frames, Room | None], Tables] = OrderedDict()
        self.bytes = 0

    def get(self, frames: Frames, room: Room | None = None) -> Tables:
        key = frames, room
        if tables := self._tables.get(key):
            self._tables.move_to_end(key)
            return tables
        tables = build(self._geometry, frames, room, self._device)
        if tables.buffer.nbytes <= CACHE_BYTES:
            self._tables[key] = tables
            self.bytes += tables.buffer.nbytes
            while self.bytes > CACHE_BYTES:
                self.bytes -= self._tables.popitem(last=False)[1].buffer.nbytes
        return tables
