"""Where each patch of a batch stands in a vision tower, worked out on the host.

A frame is one temporal patch of an image or a clip, given as (height, width) in patches. A cell is
the square of patches that merge into one token; its patches are adjacent rows.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Frames = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Geometry:
    merge: int
    window: int = 0  # a window's side in cells, if the tower has windows
    learned_side: int = 0  # the side of the learned position table, if the tower has one

    @property
    def window_rows(self) -> int:
        return (self.window * self.merge) ** 2


class Room(NamedTuple):
    """The padded sizes of a table. Batches that share them can share a CUDA graph."""

    rows: int
    frames: int
    windows: int


def count_rows(frames: Frames) -> int:
    return sum(height * width for height, width in frames)


def count_windows(geometry: Geometry, frames: Frames) -> int:
    side = geometry.window * geometry.merge
    return sum(-(-height // side) * -(-width // side) for height, width in frames) if side else 0


def lay_out(geometry: Geometry, frames: Frames, room: Room | None) -> list[np.ndarray]:
    """The columns of `grid_tables.Tables`, in its order."""
    unit = geometry.merge**2
    distinct = {frame: _frame(geometry, *frame) for frame in set(frames)}
    orders, places, window_sizes, corners, shares = zip(*map(distinct.get, frames), strict=True)
    frame_bounds = np.cumsum([0, *(height * width for height, width in frames)])
    window_bounds = np.concatenate([[0], *window_sizes]).cumsum()
    order = np.concatenate([o + at // unit for o, at in zip(orders, frame_bounds, strict=False)])
    restore = np.empty_like(order)
    restore[order] = np.arange(len(order))
    source = (order[:, None] * unit + np.arange(unit)).ravel()
    by_row = [source, *map(np.concatenate, (places, corners, shares))]
    if room:
        # Padding repeats the first patch, in a frame and windows of its own. Rows that attention
        # skipped would hold stale bits, and a NaN among them would reach the live rows beside.
        rows = len(source)
        by_row = [_padded(column, room.rows, 0) if column.size else column for column in by_row]
        restore = _padded(restore, room.rows // unit, 0)
        frame_bounds = _padded(frame_bounds, room.frames + 1, room.rows)
        if geometry.window:
            spare = np.arange(rows, room.rows, geometry.window_rows)[1:]
            window_bounds = _padded(np.append(window_bounds, spare), room.windows + 1, room.rows)
    return [by_row[0], restore, by_row[1], frame_bounds, window_bounds, *by_row[2:]]


def _padded(column: np.ndarray, length: int, value: int) -> np.ndarray:
    padded = np.full((length, *column.shape[1:]), value, column.dtype)
    padded[: len(column)] = column
    return padded


def _frame(geometry: Geometry, height: int, width: int) -> tuple[np.ndarray, ...]:
    merge, window = geometry.merge, geometry.window
    order = np.arange(height * width // merge**2, dtype=np.int32)
    window_sizes: np.ndarray = order[:0]
    if window:
        cell_y, cell_x = np.divmod(order, width // merge)
        owner = cell_y // window * -(-width // (merge * window)) + cell_x // window
        order, window_sizes = order[owner.argsort(kind="stable")], np.bincount(owner) * merge**2
    cell_y, cell_x = np.divmod(order[:, None], width // merge)
    inner_y, inner_x = np.divmod(np.arange(merge**2, dtype=np.int32), merge)
    y, x = (cell_y * merge + inner_y).ravel(), (cell_x * merge + inner_x).ravel()
    corners = shares = np.empty((0, 4), np.int32)
    if side := geometry.learned_side:
        (ys, y_shares), (xs, x_shares) = _neighbours(side, height), _neighbours(side, width)
        corners = (ys[:, [0, 0, 1, 1]] * side).take(y, 0) + xs[:, [0, 1, 0, 1]].take(x, 0)
        shares = y_shares[:, [0, 0, 1, 1]].take(y, 0) * x_shares[:, [0, 1, 0, 1]].take(x, 0)
    return order, np.stack((y, x), 1), window_sizes, corners, shares.view(np.int32)


@functools.lru_cache(256)
def _neighbours(side: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For `count` points spread from 0 to `side - 1`: the two nearest integers and their shares."""
    beyond, below = np.modf(np.linspace(0, side - 1, count))
    nearest = np.stack((below, np.minimum(below + 1, side - 1)), 1)
    return nearest.astype(np.int32), np.stack((1 - beyond, beyond), 1).astype(np.float32)
