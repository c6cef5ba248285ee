"""CUDA graphs of the encoder over padded sizes, so that a call costs the host a few launches."""

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from sglang_mm_resident._srt.tower.encoder import Encoder
from sglang_mm_resident._srt.tower.recorder import Recorder
from sglang_mm_resident._state import grid_tables
from sglang_mm_resident._state.frame_layout import Frames, Room, count_rows, count_windows
from sglang_mm_resident._state.grid_tables import Tables

# In cells. Matrix products work in tiles of 128 or 256 rows, so these steps waste little.
SIZES = (*range(32, 512, 32), *range(512, 2048 + 1, 64))
# FlashAttention plans 31 frames with one warp. A large graph has room for more, of 128 patches.
_FRAMES, _ROWS_A_FRAME = 31, 128


class _Graph(NamedTuple):
    replay: Callable[[], None]
    patches: torch.Tensor
    tables: Tables
    levels: list[torch.Tensor]


class Graphs:
    """All share one memory pool and one set of buffers, so only the last result is whole."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        geometry = encoder.geometry
        # Edge windows are part empty: allow for twice as many as would hold the rows.
        self._rooms = [
            Room(
                rows,
                max(_FRAMES, rows // _ROWS_A_FRAME),
                2 * rows // geometry.window_rows + 8 if geometry.window else 0,
            )
            for rows in (cells * geometry.merge**2 for cells in SIZES)
        ]
        self._weights = [
            (module._parameters, name)
            for module in encoder.tower.modules()
            for name, _ in module.named_parameters(recurse=False)
        ]
        self._capture()

    def room_for(self, frames: Frames) -> Room | None:
        """The smallest size that holds these frames and its own padding, if any does."""
        rows = count_rows(frames)
        index = bisect.bisect_left(self._rooms, (rows,))
        if index == len(self._rooms) or len(frames) >= self._rooms[index].frames:
            return None
        room, geometry = self._rooms[index], self._encoder.geometry
        if geometry.window:
            for_padding = -(-(room.rows - rows) // geometry.window_rows)
            if count_windows(geometry, frames) + for_padding > room.windows:
                return None
        return room

    def follow_weights(self) -> None:
        """A weight update writes in place, which a graph follows. This is for any that does not."""
        if self._addresses() != self._captured_addresses:
            self._capture()

    def run(self, patches: torch.Tensor, tables: Tables, room: Room) -> list[torch.Tensor]:
        graph = self._graphs[room]
        graph.tables.buffer.copy_(tables.buffer)
        torch.index_select(patches, 0, tables.source, out=graph.patches)
        graph.replay()
        return graph.levels

    def _addresses(self) -> list[int]:
        return [owned[name].data_ptr() for owned, name in self._weights]

    def _capture(self) -> None:
        encoder, device = self._encoder, self._encoder.tower.device
        self._graphs: dict[Room, _Graph] = {}
        cell = ((encoder.geometry.merge,) * 2,)
        blanks = [grid_tables.build(encoder.geometry, cell, room, device) for room in self._rooms]
        shape = (self._rooms[-1].rows, encoder.patch_width)
        patches = torch.zeros(shape, dtype=encoder.tower.dtype, device=device)
        buffer = blanks[-1].buffer
        recorder = Recorder(device)
        # Libraries set themselves up at a stream's first use, which a capture cannot hold.
        first = recorder.run(lambda: encoder(patches[: self._rooms[0].rows], blanks[0]))
        results = [level.new_empty(SIZES[-1], level.shape[1]) for level in first]
        # The largest goes first, so that the others fit in the memory that it took.
        for room, cells, blank in reversed(list(zip(self._rooms, SIZES, blanks, strict=True))):
            tables = blank.moved_to(buffer[: len(blank.buffer)])._replace(longest_frame=room.rows)
            inputs, levels = patches[: room.rows], [result[:cells] for result in results]
            replay = recorder.record(functools.partial(self._encode, inputs, tables, levels))
            self._graphs[room] = _Graph(replay, inputs, tables, levels)
        self._captured_addresses = self._addresses()

    def _encode(self, patches: torch.Tensor, tables: Tables, levels: list[torch.Tensor]) -> None:
        for level, computed in zip(levels, self._encoder(patches, tables), strict=True):
            level.copy_(computed)
