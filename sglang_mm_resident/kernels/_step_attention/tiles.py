"""Cuts a step into tiles, on the device. One graph then serves rows of any length.

Keys are split as finely as one wave of programs allows. If there are more tiles than that anyway,
then only those with over twice a program's share of the whole step are.
"""

import triton
import triton.language as tl

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._step_attention import plan
from sglang_mm_resident.kernels._step_attention import step as layout

TILE_FIELDS, _MOST_ROWS = tl.constexpr(layout.TILE_FIELDS), tl.constexpr(plan.MOST_ROWS)
ROWS_AT, ROW_FIELDS = tl.constexpr(plan.ROWS_AT), tl.constexpr(plan.ROW_FIELDS)
TASKS_AT, TASK_FIELDS = tl.constexpr(plan.TASKS_AT), tl.constexpr(plan.TASK_FIELDS)
_BLOCK = tl.constexpr(256)


def cut(step: layout.Step) -> None:
    """Once a step, for all of its layers. The twin needs no tiles."""
    if not uses_triton(step.lengths):
        return
    rows, tiling = len(step.lengths), step.tiling
    cut_kernel[(rows,)](
        *(step.counts, step.tiles, step.ranked, step.first_parts, step.joins),
        *(step.lengths, step.new, step.first_planned, step.plan),
        *(rows, tiling.wave, 2 * tiling.keys, tiling.tile_rows),
    )


@triton.jit
def _read(  # type: ignore[no-untyped-def]
    lengths, new, table, first_planned, row, rows,
):  # fmt: skip
    """A row's tokens, where its own keys start, how many they are, and its parts from the plan."""
    tokens = tl.load(new + row, row < rows, 0)
    planned = (tokens > 0) & (row >= first_planned) & (row < first_planned + _MOST_ROWS)
    record = table + ROWS_AT + tl.where(planned, row - first_planned, 0) * ROW_FIELDS
    start, shared = tl.load(record, planned, 0), tl.load(record + 1, planned, 0)
    return tokens, start, tl.load(lengths + row, row < rows, 0) - start, shared


@triton.jit
def _split(keys, shared, longest):  # type: ignore[no-untyped-def]
    """The pieces of a row's own keys, and the parts of each token: none if one tile is all."""
    pieces = tl.maximum(tl.cdiv(keys, longest), 1)
    return pieces, tl.where(pieces + shared > 1, pieces + shared, 0)


@triton.jit
def _write(  # type: ignore[no-untyped-def]
    tiles, index, live, first, count, row, start, end, seen, part, by_rank,
):  # fmt: skip
    fields = first, count, row, start, end, seen, part, by_rank
    for field in tl.static_range(TILE_FIELDS):
        tl.store(tiles + index * TILE_FIELDS + field, fields[field], live)


@triton.jit
def _longest_piece(  # type: ignore[no-untyped-def]
    lengths, new, table, first_planned, rows, wave, least_keys, TOKENS: tl.constexpr,
):  # fmt: skip
    lane, work, most_keys = tl.arange(0, _BLOCK), tl.full([], 0, tl.int64), 0
    for first in range(0, rows, _BLOCK):
        each, _, keys, _ = _read(lengths, new, table, first_planned, first + lane, rows)
        work += tl.sum(tl.cdiv(each, TOKENS).to(tl.int64) * keys)
        most_keys = tl.maximum(most_keys, tl.max(keys))
    share = tl.minimum(tl.maximum(tl.cdiv(work, wave), least_keys), 2**26).to(tl.int32)
    tried, made = share * (8 + tl.arange(0, 8)) // 8, tl.zeros([8], tl.int32)
    for first in range(0, rows, _BLOCK):
        each, _, keys, _ = _read(lengths, new, table, first_planned, first + lane, rows)
        made += tl.sum(tl.cdiv(each, TOKENS)[:, None] * tl.cdiv(keys[:, None], tried[None, :]), 0)
    # Joining is not free, so it must shorten the slowest program by a fifth.
    pays = (made <= wave) & (tried <= most_keys - most_keys // 5)
    return tl.min(tl.where(pays, tried, 2 * share))


@triton.jit(do_not_specialize=["rows", "wave", "least_keys"])
def cut_kernel(  # type: ignore[no-untyped-def]
    counts, tiles, ranked, first_parts, joins, lengths, new, planned_from, table,
    rows, wave, least_keys, TOKENS: tl.constexpr,
):  # fmt: skip
    """A program writes one row's tiles, and finds their place by counting the rows before it."""
    row, lane, first_planned = tl.program_id(0), tl.arange(0, _BLOCK), tl.load(planned_from)
    tasks = tl.load(table, first_planned < rows, 0)
    for first in range(row * _BLOCK, tasks, rows * _BLOCK):
        task, live = table + TASKS_AT + (first + lane) * TASK_FIELDS, first + lane < tasks
        start, end = tl.load(task, live), tl.load(task + 1, live)
        source, rank = first_planned + tl.load(task + 2, live, 0), tl.load(task + 3, live)
        count, part = tl.load(task + 4, live), tl.load(task + 5, live)
        _write(tiles, first + lane, live, rank, count, source, start, end, end, part, 1)

    longest = _longest_piece(lengths, new, table, first_planned, rows, wave, least_keys, TOKENS)
    token_at, tile_at, part_at, join_at = 0, tasks, 0, 0
    for first in range(0, row, _BLOCK):
        each, _, keys, theirs = _read(lengths, new, table, first_planned, first + lane, row)
        splits, their_parts = _split(keys, theirs, longest)
        token_at += tl.sum(each)
        tile_at += tl.sum(tl.cdiv(each, TOKENS) * splits)
        part_at += tl.sum(each * their_parts)
        join_at += tl.sum(tl.where(their_parts > 0, each, 0))

    tokens, own_start, own_keys, shared = _read(lengths, new, table, first_planned, row, rows)
    pieces, parts = _split(own_keys, shared, longest)
    own_tiles, joined = tl.cdiv(tokens, TOKENS) * pieces, tl.where(parts > 0, tokens, 0)
    for first in range(0, own_tiles, _BLOCK):
        index = first + lane
        # A prompt's last tokens see the most keys, so they start first.
        token, piece = (own_tiles - 1 - index) // pieces * TOKENS, index % pieces
        count = tl.minimum(tokens - token, TOKENS)
        seen = own_start + own_keys - tokens + token + 1
        size = tl.cdiv(seen + count - 1 - own_start, 16 * pieces) * 16
        start = own_start + piece * size
        end, part = tl.minimum(start + size, seen + count - 1), shared + piece
        _write(
            tiles, tile_at + index, index < own_tiles,
            token_at + token, count, row, start, end, seen, tl.where(parts > 0, part, -1), 0,
        )  # fmt: skip
    for first in range(0, joined, _BLOCK):
        token = first + lane
        tl.store(first_parts + token_at + token, part_at + token * parts, token < joined)
        tl.store(joins + 2 * (join_at + token), token_at + token, token < joined)
        tl.store(joins + 2 * (join_at + token) + 1, parts, token < joined)

    place = row - first_planned
    if (place >= 0) & (place < _MOST_ROWS):
        of_rank = tl.load(table + ROWS_AT + place * ROW_FIELDS + 2)
        tl.store(ranked + place, token_at - place + of_rank)
    if row == rows - 1:
        tl.store(counts, tile_at + own_tiles)
        tl.store(counts + 1, join_at + joined)
        tl.store(counts + 2, token_at + tokens)
