"""Two kernels: the first runs a plan's tasks, and the second joins each row's parts to its tail.

A part is a normalised output with the log of its weight, so it joins as one more key and value.
"""

import triton
import triton.language as tl

from sglang_mm_resident.kernels._dot import dot
from sglang_mm_resident.kernels._shared_attention import plan

ROWS_AT, ROW_FIELDS = tl.constexpr(plan.ROWS_AT), tl.constexpr(plan.ROW_FIELDS)
TASKS_AT, TASK_FIELDS = tl.constexpr(plan.TASKS_AT), tl.constexpr(plan.TASK_FIELDS)


@triton.jit
def _fold(
    scores: tl.tensor, values: tl.tensor, peak: tl.tensor, total: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the running softmax, in base 2."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    mixed = dot(weights.to(values.dtype), values, mixed * fade[:, None])
    return higher, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def _widened(cached: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Bytes are FP8 e4m3, on a chip without that type: an fp16's bits, with a lower bias."""
    if cached.dtype == tl.uint8:
        bits = cached.to(tl.uint16)
        cached = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
    return cached.to(dtype)


@triton.jit
def attend(
    queries: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale_log2: tl.tensor,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    seen: tl.tensor = None,
    STAGES: tl.constexpr = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Over keys `start` to `end`. With `seen`, each query stops at that key."""
    lane = tl.arange(0, queries.shape[1])[None, :]
    peak = tl.full([queries.shape[0]], -1e30, tl.float32)
    total = tl.zeros([queries.shape[0]], tl.float32)
    mixed = tl.zeros([queries.shape[0], queries.shape[1]], tl.float32)
    for first in tl.range(start, end, KEYS, num_stages=STAGES):
        key = first + tl.arange(0, KEYS)
        live = key < end
        page = tl.load(pages + key // PAGE, live, 0).to(tl.int64)
        at = (page * PAGE_STRIDE + key % PAGE * SLOT_STRIDE)[:, None] + lane
        keys, values = tl.load(k + at, live[:, None], 0.0), tl.load(v + at, live[:, None], 0.0)
        keys, values = _widened(keys, queries.dtype), _widened(values, queries.dtype)
        visible = live[None, :] if seen is None else key[None, :] < tl.minimum(seen, end)[:, None]
        scores = tl.where(visible, dot(queries, keys.T) * scale_log2, -float("inf"))
        peak, total, mixed = _fold(scores, values, peak, total, mixed)
    return peak, total, mixed


@triton.jit(do_not_specialize=["table_stride", "most_parts"])
def tasks_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    page_table: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    log_weights: tl.tensor,
    window: tl.tensor,
    table_stride: tl.tensor,
    most_parts: tl.tensor,
    scale_log2: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    member, within = tl.arange(0, QUERIES) // GROUP, tl.arange(0, QUERIES) % GROUP
    lane = tl.arange(0, SIZE)[None, :]
    if window is not None:
        q += tl.load(window) * (KV_HEADS * GROUP * SIZE)
        page_table += tl.load(window + 1).to(tl.int64) * table_stride
    for work in range(tl.program_id(0), tl.load(table) * KV_HEADS, tl.num_programs(0)):
        task, head = table + TASKS_AT + work // KV_HEADS * TASK_FIELDS, work % KV_HEADS
        start, end = tl.load(task), tl.load(task + 1)
        pages = page_table + tl.load(task + 2).to(tl.int64) * table_stride
        live = member < tl.load(task + 4)
        row = tl.load(table + ROWS_AT + (tl.load(task + 3) + member) * ROW_FIELDS + 3, live, 0)
        part = tl.load(table + ROWS_AT + row * ROW_FIELDS + 1) + tl.load(task + 5)
        query = (row * KV_HEADS + head) * GROUP + within
        queries = tl.load(q + query[:, None] * SIZE + lane, live[:, None], 0.0)
        of_head = tl.cast(head, tl.int64) * HEAD_STRIDE
        peak, total, mixed = attend(
            queries,
            k + of_head,
            v + of_head,
            pages,
            start,
            end,
            scale_log2,
            PAGE,
            PAGE_STRIDE,
            SLOT_STRIDE,
            KEYS,
        )
        place = (head * most_parts + part) * GROUP + within
        tl.store(parts + place[:, None] * SIZE + lane, mixed * (1 / total)[:, None], live[:, None])
        tl.store(log_weights + place, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["table_stride", "most_parts"])
def tails_kernel(
    out: tl.tensor,
    lengths: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    page_table: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    log_weights: tl.tensor,
    window: tl.tensor,
    table_stride: tl.tensor,
    most_parts: tl.tensor,
    scale_log2: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    within, lane = tl.arange(0, QUERIES)[:, None], tl.arange(0, SIZE)[None, :]
    last = tl.program_id(0) + 1
    if window is not None:
        skipped, first_row = tl.load(window) * (KV_HEADS * GROUP * SIZE), tl.load(window + 1)
        q, out, lengths = q + skipped, out + skipped, lengths + first_row
        page_table += first_row.to(tl.int64) * table_stride
        last = tl.load(window + 2) * KV_HEADS
    for work in range(tl.program_id(0), last, tl.num_programs(0)):
        row, head = work // KV_HEADS, work % KV_HEADS
        record = table + ROWS_AT + row * ROW_FIELDS
        at = (work * GROUP + within) * SIZE + lane
        first = (head * most_parts + tl.load(record + 1)) * GROUP
        count = tl.load(record + 2) * GROUP
        of_head = tl.cast(head, tl.int64) * HEAD_STRIDE
        peak, total, mixed = attend(
            tl.load(q + at, within < GROUP, 0.0),
            k + of_head,
            v + of_head,
            page_table + tl.cast(row, tl.int64) * table_stride,
            tl.load(record),
            tl.load(lengths + row),
            scale_log2,
            PAGE,
            PAGE_STRIDE,
            SLOT_STRIDE,
            KEYS,
        )
        for done in range(0, count, KEYS):
            index = done + tl.arange(0, KEYS)
            live = index < count
            values = tl.load(parts + (first + index)[:, None] * SIZE + lane, live[:, None], 0.0)
            weight = tl.load(log_weights + first + index, live, -float("inf"))
            scores = tl.where((index % GROUP)[None, :] == within, weight[None, :], -float("inf"))
            peak, total, mixed = _fold(scores, values, peak, total, mixed)
        tl.store(out + at, mixed * (1 / total)[:, None], within < GROUP)
