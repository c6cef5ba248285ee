"""Where each patch of a batch stands in a vision tower, worked out on the host.

A frame is one temporal patch of an image or a clip, given as (height, width) in patches. A cell is
the square of patches that merge into one token; its patches are adjacent rows.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Frames = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Tiling:
    merge: int
    window: int = 0  # a window's side in cells, if the tower has windows
    learned_side: int = 0  # the side of the learned position table, if the tower has one
    taps: int = 2  # along each axis of that table: 2 is bilinear, and 4 bicubic
    aligned: bool = False  # torch's `align_corners`

    @property
    def window_rows(self) -> int:
        return (self.window * self.merge) ** 2


class Room(NamedTuple):
    """The padded sizes of a table. Batches that share them can share a CUDA graph."""

    rows: int
    frames: int
    windows: int


def frames_of(grids: Iterable[Sequence[int]]) -> Frames:
    return tuple((height, width) for steps, height, width in grids for _ in range(steps))


def count_rows(frames: Frames) -> int:
    return sum(height * width for height, width in frames)


def count_windows(tiling: Tiling, frames: Frames) -> int:
    side = tiling.window * tiling.merge
    return sum(-(-height // side) * -(-width // side) for height, width in frames) if side else 0


def lay_out(tiling: Tiling, frames: Frames, room: Room | None) -> list[np.ndarray]:
    """The columns of `tables.Tables`, in its order."""
    unit = tiling.merge**2
    distinct = {frame: _frame(tiling, *frame) for frame in set(frames)}
    orders, places, window_sizes, picks, shares = zip(*map(distinct.get, frames), strict=True)
    frame_bounds = np.cumsum([0, *(height * width for height, width in frames)])
    window_bounds = np.concatenate([[0], *window_sizes]).cumsum()
    order = np.concatenate([o + at // unit for o, at in zip(orders, frame_bounds, strict=False)])
    restore = np.empty_like(order)
    restore[order] = np.arange(len(order))
    source = (order[:, None] * unit + np.arange(unit)).ravel()
    by_row = [source, *map(np.concatenate, (places, picks, shares))]
    if room:
        # Padding repeats the first patch, in a frame and windows of its own. Rows that attention
        # skipped would hold stale bits, and a NaN among them would reach the live rows beside.
        rows = len(source)
        by_row = [_padded(column, room.rows, 0) if column.size else column for column in by_row]
        restore = _padded(restore, room.rows // unit, 0)
        frame_bounds = _padded(frame_bounds, room.frames + 1, room.rows)
        if tiling.window:
            spare = np.arange(rows, room.rows, tiling.window_rows)[1:]
            window_bounds = _padded(np.append(window_bounds, spare), room.windows + 1, room.rows)
    whole = by_row[0], restore, by_row[1], frame_bounds, window_bounds, by_row[2]
    return [*(column.astype(np.int32, copy=False) for column in whole), by_row[3]]


def _padded(column: np.ndarray, length: int, value: int) -> np.ndarray:
    padded = np.full((length, *column.shape[1:]), value, column.dtype)
    padded[: len(column)] = column
    return padded


def _frame(tiling: Tiling, height: int, width: int) -> tuple[np.ndarray, ...]:
    merge, window = tiling.merge, tiling.window
    order = np.arange(height * width // merge**2, dtype=np.int32)
    window_sizes: np.ndarray = order[:0]
    if window:
        cell_y, cell_x = np.divmod(order, width // merge)
        owner = cell_y // window * -(-width // (merge * window)) + cell_x // window
        order, window_sizes = order[owner.argsort(kind="stable")], np.bincount(owner) * merge**2
    cell_y, cell_x = np.divmod(order[:, None], width // merge)
    inner_y, inner_x = np.divmod(np.arange(merge**2, dtype=np.int32), merge)
    y, x = (cell_y * merge + inner_y).ravel(), (cell_x * merge + inner_x).ravel()
    picks = shares = np.empty((0, 1), np.int32)
    if tiling.learned_side:
        (ys, y_shares), (xs, x_shares) = _neighbours(tiling, height), _neighbours(tiling, width)
        down, across = np.divmod(np.arange(tiling.taps**2), tiling.taps)
        picks = (ys[:, down] * tiling.learned_side).take(y, 0) + xs[:, across].take(x, 0)
        shares = y_shares[:, down].take(y, 0) * x_shares[:, across].take(x, 0)
    return order, np.stack((y, x), 1), window_sizes, picks, shares


@functools.lru_cache(256)
def _neighbours(tiling: Tiling, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For `count` points along the learned table: the nearest entries, and their shares."""
    side, reach = tiling.learned_side, tiling.taps // 2
    centres = (np.arange(count) + 0.5) * side / count - 0.5
    points = (np.linspace(0, side - 1, count) if tiling.aligned else centres)[:, None]
    nearest = np.floor(points) + np.arange(1 - reach, 1 + reach)
    gap = abs(points - nearest)
    shares = 1 - gap
    if reach == 2:  # Keys' cubic, with torch's a = -0.75
        near, far = np.polyval([1.25, -2.25, 0, 1], gap), np.polyval([-0.75, 3.75, -6, 3], gap)
        shares = np.where(gap <= 1, near, far)
    return nearest.clip(0, side - 1).astype(np.int32), shares.astype(np.float32)
