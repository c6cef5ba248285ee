"""A vision tower's tables on the device, cached by grid. None depends on the weights."""

from collections import OrderedDict
from typing import NamedTuple

import torch

from sglang_mm_resident._state.staging import upload
from sglang_mm_resident._vision.tower.layout import Frames, Room, Tiling, lay_out

CACHE_BYTES = 32 << 20


class Tables(NamedTuple):
    """Views of one buffer, so that one copy moves them all. Rows are in window order."""

    buffer: torch.Tensor
    longest_frame: int
    source: torch.Tensor  # the input patch that each row takes
    restore: torch.Tensor  # where each of the input's cells went
    places: torch.Tensor  # each row's (y, x)
    frame_bounds: torch.Tensor
    window_bounds: torch.Tensor
    picks: torch.Tensor  # the learned positions around each row
    shares: torch.Tensor  # their weights


def build(
    tiling: Tiling,
    frames: Frames,
    room: Room | None,
    device: torch.device,
    into: torch.Tensor | None = None,
) -> Tables:
    buffer, views = upload(lay_out(tiling, frames, room), device, into)
    return Tables(buffer, room.rows if room else max(h * w for h, w in frames), *views)


class TableCache:
    """The most recently used tables, up to `CACHE_BYTES`."""

    def __init__(self, tiling: Tiling, device: torch.device) -> None:
        self._tiling, self._device = tiling, device
        self._tables: OrderedDict[tuple[Frames, Room | None], Tables] = OrderedDict()
        self.bytes = 0

    def get(self, frames: Frames, room: Room | None = None) -> Tables:
        key = frames, room
        if tables := self._tables.get(key):
            self._tables.move_to_end(key)
            return tables
        tables = build(self._tiling, frames, room, self._device)
        if tables.buffer.nbytes <= CACHE_BYTES:
            self._tables[key] = tables
            self.bytes += tables.buffer.nbytes
            while self.bytes > CACHE_BYTES:
                self.bytes -= self._tables.popitem(last=False)[1].buffer.nbytes
        return tables
