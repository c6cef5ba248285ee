"""CUDA graphs of the forward pass over padded sizes, so that a call is a few launches."""

import bisect
import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch

from sglang_mm_resident._vision.tower.forward import Forward
from sglang_mm_resident._vision.tower.layout import Frames, Room, count_rows, count_windows
from sglang_mm_resident._vision.tower.tables import Tables, build

# In cells. Matrix products work in tiles of 128 or 256 rows, so these steps waste little.
SIZES = (*range(32, 512, 32), *range(512, 2048 + 1, 64))
# FlashAttention plans 31 frames with one warp. A large graph has room for more, of 128 patches.
_FRAMES, _ROWS_A_FRAME = 31, 128


class Recorder:
    """Unlike `torch.cuda.graph`, does not collect garbage and empty the allocator each time."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def run(self, work: Callable[[], list[torch.Tensor]]) -> list[torch.Tensor]:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = work()
        self.stream.synchronize()
        return result

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay


class _Graph(NamedTuple):
    replay: Callable[[], None]
    patches: torch.Tensor
    tables: Tables
    levels: list[torch.Tensor]


class Graphs:
    """All share one memory pool and one set of buffers, so only the last result is whole."""

    _graphs: dict[Room, _Graph]

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        tiling = forward.parts.tiling
        # Edge windows are part empty: allow for twice as many as would hold the rows.
        self._rooms = [
            Room(
                rows,
                max(_FRAMES, rows // _ROWS_A_FRAME),
                2 * rows // tiling.window_rows + 8 if tiling.window else 0,
            )
            for rows in (cells * tiling.merge**2 for cells in SIZES)
        ]
        self._weights = [
            (module._parameters, name)
            for root in forward.parts.modules
            for module in root.modules()
            for name, _ in module.named_parameters(recurse=False)
        ]
        self._capture()

    def room_for(self, frames: Frames) -> Room | None:
        """The smallest size that holds these frames and its own padding, if any does."""
        rows = count_rows(frames)
        index = bisect.bisect_left(self._rooms, (rows,))
        if index == len(self._rooms) or len(frames) >= self._rooms[index].frames:
            return None
        room, tiling = self._rooms[index], self._forward.parts.tiling
        if tiling.window:
            for_padding = -(-(room.rows - rows) // tiling.window_rows)
            if count_windows(tiling, frames) + for_padding > room.windows:
                return None
        return room

    def batches(self, frames: Frames) -> list[tuple[Frames, Room]]:
        """Those that graphs take in turn, or none.

        Large frames that overflow one graph fill the GPU better in one eager call. Small ones
        would be done before the host had launched it.
        """
        if room := self.room_for(frames):
            return [(frames, room)]
        if count_rows(frames) > len(frames) * self._rooms[-1].rows // 4:
            return []
        batches: list[tuple[Frames, Room]] = []
        for frame in frames:
            if batches and (room := self.room_for(longer := (*batches[-1][0], frame))):
                batches[-1] = longer, room
            elif room := self.room_for((frame,)):
                batches.append(((frame,), room))
            else:
                return []
        return batches

    def run(self, patches: torch.Tensor, tables: Tables, room: Room) -> list[torch.Tensor]:
        # A weight update writes in place, which a graph follows. This is for any that does not.
        if not self._graphs or self._addresses() != self._captured_addresses:
            self._capture()
        graph = self._graphs[room]
        graph.tables.buffer.copy_(tables.buffer)
        torch.index_select(patches, 0, tables.source, out=graph.patches)
        graph.replay()
        return graph.levels

    def release(self) -> None:
        """Ranks register each other's graph buffers for good, so those stay."""
        if not self._forward.split:
            self._graphs = {}

    def _addresses(self) -> list[int]:
        return [owned[name].data_ptr() for owned, name in self._weights]

    def _capture(self) -> None:
        forward, device, tiling = self._forward, self._forward.device, self._forward.parts.tiling
        self._graphs = {}
        blank = functools.partial(build, tiling, ((tiling.merge,) * 2,), device=device)
        smallest, buffer = blank(self._rooms[0]), blank(self._rooms[-1]).buffer
        blanks = [blank(room, into=buffer) for room in self._rooms]
        shape = (self._rooms[-1].rows, forward.patch_width)
        patches = torch.zeros(shape, dtype=forward.dtype, device=device)
        recorder = Recorder(device)
        # Libraries set themselves up at a stream's first use, which a capture cannot hold.
        first = recorder.run(lambda: forward(patches[: self._rooms[0].rows], smallest))
        results = [level.new_empty(SIZES[-1], level.shape[1]) for level in first]
        sizes = list(zip(self._rooms, SIZES, blanks, strict=True))
        with forward.layers.capturing_ranks(recorder.stream) if forward.split else nullcontext():
            # The largest goes first, so that the others fit in the memory that it took.
            for room, cells, tables in reversed(sizes):
                inputs, levels = patches[: room.rows], [result[:cells] for result in results]
                replay = recorder.record(functools.partial(self._encode, inputs, tables, levels))
                self._graphs[room] = _Graph(replay, inputs, tables, levels)
        self._captured_addresses = self._addresses()

    def _encode(self, patches: torch.Tensor, tables: Tables, levels: list[torch.Tensor]) -> None:
        for level, computed in zip(levels, self._forward(patches, tables), strict=True):
            level.copy_(computed)
