"""One tower as we run it: grids in, embeddings out."""

from typing import Any

import torch

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.tower.encoder import Encoder
from sglang_mm_resident._srt.tower.graphs import Graphs
from sglang_mm_resident._state.frame_layout import Frames
from sglang_mm_resident._state.grid_tables import TableCache

CALLS = status.Counter("tower.calls", "Calls of the vision tower that ran our code")
REPLAYS = status.Counter("tower.graph_replays", "Calls of the vision tower that replayed a graph")
TABLE_BYTES = status.Level("tower.table_bytes", "Device memory that holds tables of recent grids")


class ResidentTower:
    def __init__(self, tower: Any) -> None:
        self.encoder = Encoder(tower)
        self.graphs: Graphs | None = None
        self._device, self._dtype = tower.device, tower.dtype
        self._tables = TableCache(self.encoder.geometry, tower.device)

    @torch.no_grad()
    def __call__(self, patches: torch.Tensor, grid_thw: Any) -> torch.Tensor:
        frames = self._frames(patches, grid_thw)
        patches = patches.to(self._device, self._dtype, non_blocking=True)
        geometry = self.encoder.geometry
        room = self.graphs.room_for(frames, len(patches)) if self.graphs else None
        tables = self._tables.get(frames, room)
        CALLS.add()
        TABLE_BYTES.set(self._tables.bytes)
        if self.graphs and room:
            REPLAYS.add()
            levels = self.graphs.run(patches, tables, room)
        elif geometry.window:
            levels = self.encoder(patches.index_select(0, tables.source), tables)
        else:
            levels = self.encoder(patches, tables)
        # Either way the result is a new tensor of its exact size, which a cache may keep.
        cells = len(patches) // geometry.merge**2
        if geometry.window:
            return levels[0].index_select(0, tables.restore[:cells])
        return torch.cat([level[:cells] for level in levels], dim=1)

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
