"""Cuts the keys that rows share into tasks, on the host. A plan holds while its rows only grow.

A span is a range of keys that some rows share. A task is a piece of one span for one tile of
those rows, and leaves each of them a part. What no task covers is the row's tail.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

MOST_ROWS = 512
SHORTEST_SPAN = 256
# A table is these, in int32: the count of tasks, a record for each row, and one for each task.
ROWS_AT, ROW_FIELDS = 4, 3  # where its tail starts, its parts, and the row of this rank
TASKS_AT = ROWS_AT + MOST_ROWS * ROW_FIELDS
TASK_FIELDS = 6  # start, end, whose pages, first rank, rows, and which of their parts

_MOST_LEVELS = 4


@dataclass(frozen=True)
class Tiling:
    heads: int
    kv_heads: int
    head_size: int
    programs: int  # that the device runs at once
    keys: int = 64  # in a block
    stages: int = 3
    queries: int = 64  # in a tile

    @property
    def tile_rows(self) -> int:
        return self.queries * self.kv_heads // self.heads

    @property
    def wave(self) -> int:
        """The tasks that fill the device."""
        return max(self.programs // self.kv_heads, 1)

    def key_bytes(self, itemsize: int) -> int:
        """Of a key and its value, in one layer."""
        return 2 * self.kv_heads * self.head_size * itemsize

    def most_parts(self, rows: int) -> int:
        return 2 * _MOST_LEVELS * rows + self.wave * min(self.tile_rows, rows)

    @property
    def table_size(self) -> int:
        return TASKS_AT + TASK_FIELDS * self.most_parts(MOST_ROWS)


class Span(NamedTuple):
    """Keys `start` to `end` of the rows ranked `first` to `last`. Both ends are exclusive."""

    first: int
    last: int
    start: int
    end: int


def shared_spans(common: Sequence[int]) -> list[Span]:
    """`common[i]` is how many keys the rows ranked i and i + 1 share. Outer spans come first."""
    spans = []
    groups = [(0, len(common) + 1, 0, 0)] if common else []
    while groups:
        first, last, start, level = groups.pop()
        inner = common[first : last - 1]
        if level == _MOST_LEVELS or max(inner) < start + SHORTEST_SPAN:
            continue
        if (end := min(inner)) >= start + SHORTEST_SPAN:
            spans.append(Span(first, last, start, end))
            start, level = end, level + 1
        cuts = [rank for rank, n in enumerate(inner, first + 1) if n < start + SHORTEST_SPAN]
        bounds = zip([first, *cuts], [*cuts, last], strict=True)
        groups += [(low, high, start, level) for low, high in bounds if high - low > 1]
    return spans


def keys_spared(spans: Sequence[Span], tiling: Tiling) -> int:
    """Each tile reads its span, where each row would have."""
    return sum((s.last - s.first - _tiles(s, tiling)) * (s.end - s.start) for s in spans)


def table(order: Sequence[int], spans: Sequence[Span], tiling: Tiling) -> np.ndarray:
    """`order` lists the rows by rank. Each has at least one key of its own."""
    size = _task_size(spans, len(order), tiling)
    tails, parts = np.zeros((2, len(order)), np.int32)
    tasks = []
    for first, last, start, end in spans:
        pieces = list(enumerate(range(start, end, size), int(parts[first])))
        parts[first:last] += len(pieces)
        tails[first:last] = end
        tasks += [
            (at, min(at + size, end), order[first], rank, min(tiling.tile_rows, last - rank), part)
            for part, at in pieces
            for rank in range(first, last, tiling.tile_rows)
        ]

    packed = np.zeros(TASKS_AT + TASK_FIELDS * len(tasks), np.int32)
    packed[0] = len(tasks)
    rows = packed[ROWS_AT:TASKS_AT].reshape(-1, ROW_FIELDS)
    rows[list(order), :2] = np.stack([tails, parts], 1)
    rows[: len(order), 2] = order
    packed[TASKS_AT:] = np.ravel(tasks)
    return packed


def _tiles(span: Span, tiling: Tiling) -> int:
    return -(-(span.last - span.first) // tiling.tile_rows)


def _task_size(spans: Sequence[Span], rows: int, tiling: Tiling) -> int:
    """The fewest keys a task with which the tasks fit whole waves, and their parts the scratch."""
    sizes = [(s.end - s.start, _tiles(s, tiling), s.last - s.first) for s in spans]
    keys, tiles, members = np.array(sizes, np.int64).reshape(-1, 3).T
    most_tasks = -(-2 * tiles.sum() // tiling.wave) * tiling.wave

    def fits(size: int) -> bool:
        pieces = -(-keys // size)
        return bool(pieces @ tiles <= most_tasks and pieces @ members <= tiling.most_parts(rows))

    choices = range(2 * tiling.keys, keys.max(initial=0) + 3 * tiling.keys, tiling.keys)
    return choices[bisect.bisect_left(choices, True, key=fits)]
