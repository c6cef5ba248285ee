"""One tower as we run it: grids in, embeddings out."""

from collections.abc import Iterator
from typing import Any

import torch

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.tower.encoder import Encoder
from sglang_mm_resident._srt.tower.graphs import Graphs
from sglang_mm_resident._state.frame_layout import Frames, Room, count_rows
from sglang_mm_resident._state.grid_tables import TableCache, Tables

CALLS = status.Counter("tower.calls", "Calls of the vision tower that ran our code")
REPLAYS = status.Counter("tower.graph_replays", "Runs of frames that replayed a CUDA graph")
EAGER = status.Counter("tower.eager_runs", "Runs of frames that were launched kernel by kernel")
TABLE_BYTES = status.Level("tower.table_bytes", "Device memory that holds tables of recent grids")
# SGLang's sdpa backend masks every pair of a run's patches, so its time grows with their square.
_MASKED_ROWS = 512


def _short_runs(frames: Frames) -> Iterator[Frames]:
    start = rows = 0
    for index, (height, width) in enumerate(frames):
        if rows and rows + height * width > _MASKED_ROWS:
            yield frames[start:index]
            start, rows = index, 0
        rows += height * width
    yield frames[start:]


class ResidentTower:
    def __init__(self, tower: Any) -> None:
        self.encoder = Encoder(tower)
        self.graphs: Graphs | None = None
        self._device, self._dtype = tower.device, tower.dtype
        self._masks = tower.blocks[0].attn.qkv_backend_name == "sdpa"
        self._tables = TableCache(self.encoder.geometry, tower.device)

    @torch.no_grad()
    def __call__(self, patches: torch.Tensor, grid_thw: Any) -> torch.Tensor:
        frames = self._frames(patches, grid_thw)
        patches = patches.to(self._device, self._dtype, non_blocking=True)
        # A batch too large for a graph runs whole: that fills the GPU better than several graphs.
        room = self.graphs.room_for(frames) if self.graphs else None
        runs = list(_short_runs(frames)) if self._masks and not self.graphs else [frames]
        geometry, sizes = self.encoder.geometry, [count_rows(run) for run in runs]
        unit, out, done = geometry.merge**2, None, 0
        for run, part in zip(runs, patches.split(sizes), strict=True):
            tables, cells = self._tables.get(run, room), len(part) // unit
            levels = self._encode(part, tables, room)
            if out is None:
                out = levels[0].new_empty(len(patches) // unit, len(levels) * levels[0].shape[1])
            rows, done = out[done : done + cells], done + cells
            if geometry.window:
                torch.index_select(levels[0], 0, tables.restore[:cells], out=rows)
            else:
                torch.cat([level[:cells] for level in levels], dim=1, out=rows)
        CALLS.add()
        TABLE_BYTES.set(self._tables.bytes)
        assert out is not None
        return out

    def _encode(
        self, patches: torch.Tensor, tables: Tables, room: Room | None
    ) -> list[torch.Tensor]:
        if self.graphs and room:
            REPLAYS.add()
            self.graphs.follow_weights()
            return self.graphs.run(patches, tables, room)
        EAGER.add()
        if self.encoder.geometry.window:
            patches = patches.index_select(0, tables.source)
        return self.encoder(patches, tables)

    def _frames(self, patches: torch.Tensor, grid_thw: Any) -> Frames:
        """The kernels trust the tables, so a grid that does not fit the patches stops here."""
        grids = grid_thw if isinstance(grid_thw, list) else grid_thw.tolist()
        merge = self.encoder.geometry.merge
        shape = (sum(t * h * w for t, h, w in grids), self.encoder.patch_width)
        if not grids or any(min(t, h, w) < 1 or h % merge or w % merge for t, h, w in grids):
            raise ValueError(f"grids must be positive, with sides that {merge} divides: {grids}")
        if patches.shape != shape:
            raise ValueError(f"grids {grids} need patches of {shape}, not {tuple(patches.shape)}")
        return tuple((h, w) for t, h, w in grids for _ in range(t))
