"""One tower as we run it: patches and their frames in, embeddings out."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from sglang_mm_resident._vision.tower.forward import Forward
from sglang_mm_resident._vision.tower.graphs import Graphs
from sglang_mm_resident._vision.tower.layout import Frames, Room, count_rows, frames_of
from sglang_mm_resident._vision.tower.tables import TableCache, Tables


class TowerCounters(NamedTuple):
    calls: Callable[[int], None]
    replays: Callable[[int], None]
    eager_runs: Callable[[int], None]
    table_bytes: Callable[[int], None]


class Tower:
    """Takes patches on its device, cell by cell. A result owns its memory."""

    def __init__(self, forward: Forward, counters: TowerCounters) -> None:
        self.forward, self._counters = forward, counters
        self.graphs: Graphs | None = None
        self._tiling, block = forward.parts.tiling, forward.parts.blocks[0]
        self._tables = TableCache(self._tiling, forward.device)
        weights = sum(x.numel() for part in (block.attention, block.mlp) for x in part.parameters())
        # Attention over this many patches is as much arithmetic as a block's matrix products.
        self._even_at = weights // (2 * forward.heads * forward.size)

    @torch.no_grad()
    def __call__(self, patches: torch.Tensor, frames: Frames) -> torch.Tensor:
        if not (self.graphs and (batches := self.graphs.batches(frames))):
            return list(self.by_block(patches, frames))[-1]
        results, parts = [], patches.split([count_rows(some) for some, _ in batches])
        for (some, room), part in zip(batches, parts, strict=True):
            tables = self._begin(some, room)
            results.append(self._joined(self.graphs.run(part, tables, room), tables, len(part)))
        return torch.cat(results) if results[1:] else results[0]

    @torch.no_grad()
    def by_block(self, patches: torch.Tensor, frames: Frames) -> Iterator[torch.Tensor]:
        """Yields once a block: no rows, until the last. It shares no buffer with other calls."""
        tables, nothing = self._begin(frames, None), patches[:0]
        if self._tiling.window:
            patches = patches.index_select(0, tables.source)
        for levels in self.forward.by_block(patches, tables):
            yield self._joined(levels, tables, len(patches)) if levels else nothing

    def release(self) -> None:
        """Frees the device's memory. The next call takes what it needs again."""
        self._tables = TableCache(self._tiling, self.forward.device)
        self._counters.table_bytes(0)
        if self.graphs:
            self.graphs.release()

    def block_work(self, tokens: int) -> list[float]:
        """Each block's arithmetic on one frame. A token of a small image comes to 1 in all."""
        parts = self.forward.parts
        share, full = tokens / len(parts.blocks), tokens * self._tiling.merge**2 / self._even_at
        return [share * (1 + full * (i not in parts.windowed)) for i in range(len(parts.blocks))]

    def from_processor(self, pixels: torch.Tensor, grids: Sequence[Sequence[int]]) -> torch.Tensor:
        """The kernels trust the tables, so a grid that does not fit the patches stops here."""
        forward, merge, patches = self.forward, self._tiling.merge, pixels
        if not grids or any(min(t, h, w) < 1 or h % merge or w % merge for t, h, w in grids):
            raise ValueError(f"grids must be positive, with sides that {merge} divides: {grids}")
        shape = (sum(t * h * w for t, h, w in grids), forward.patch_width)
        if forward.parts.raster and pixels.dim() > 3:  # each patch is (channels, side, side)
            patches = pixels.flatten(-3).flatten(0, -2)
        if patches.shape != shape:
            raise ValueError(f"grids {grids} need patches of {shape}, not {tuple(pixels.shape)}")
        patches = patches.to(forward.device, forward.dtype, non_blocking=True)
        frames = frames_of(grids)
        if forward.parts.raster:
            pairs = zip(patches.split([h * w for h, w in frames]), frames, strict=True)
            cells = (
                x.reshape(h // merge, merge, w // merge, -1).transpose(1, 2) for x, (h, w) in pairs
            )
            patches = torch.cat([x.reshape(-1, shape[1]) for x in cells])
        return self(patches, frames)

    def _begin(self, frames: Frames, room: Room | None) -> Tables:
        tables, counters = self._tables.get(frames, room), self._counters
        counters.calls(1)
        (counters.replays if room else counters.eager_runs)(1)
        counters.table_bytes(self._tables.bytes)
        return tables

    def _joined(self, levels: list[torch.Tensor], tables: Tables, rows: int) -> torch.Tensor:
        cells = rows // self._tiling.merge**2
        if self._tiling.window:
            return levels[0].index_select(0, tables.restore[:cells])
        return torch.cat([level[:cells] for level in levels], dim=1)


class Towers(dict[Any, Tower]):
    """A process's towers, each by the module of SGLang's that it stands in for."""
