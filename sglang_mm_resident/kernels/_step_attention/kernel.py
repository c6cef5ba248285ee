"""Two kernels: the first runs a step's tiles, and the second joins the tokens that took several.

Decode rows wait for memory and prompts for the tensor cores, so one launch overlaps them.
"""

import triton
import triton.language as tl

from sglang_mm_resident.kernels._step_attention.attend import attend
from sglang_mm_resident.kernels._step_attention.tiles import TILE_FIELDS


@triton.jit
def _run_tile(  # type: ignore[no-untyped-def]
    tile, head, out, q, k, v, pages, ranked, first_parts, parts, log_weights,
    q_stride, scale_log2, value_scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    member, lane = tl.arange(0, QUERIES) // GROUP, tl.arange(0, SIZE)[None, :]
    q_head = head * GROUP + tl.arange(0, QUERIES) % GROUP
    live, part, by_rank = member < tl.load(tile + 1), tl.load(tile + 6), tl.load(tile + 7) != 0
    token = tl.load(tile) + member
    token = tl.where(by_rank, tl.load(ranked + token, live & by_rank, 0), token).to(tl.int64)
    queries = tl.load(q + (token * q_stride + q_head * SIZE)[:, None] + lane, live[:, None], 0.0)
    peak, total, mixed = attend(
        queries, k, v, pages, tl.load(tile + 3), tl.load(tile + 4), scale_log2,
        PAGE, PAGE_STRIDE, SLOT_STRIDE, KEYS, tl.load(tile + 5) + member, STAGES,
    )  # fmt: skip
    # The highest score weighs 1. Less means that the token saw none of these keys.
    total = tl.maximum(total, 1.0)
    result = (mixed * (value_scale / total)[:, None]).to(out.dtype.element_ty)
    if part < 0:
        tl.store(out + (token * HEADS + q_head)[:, None] * SIZE + lane, result, live[:, None])
    else:
        place = (tl.load(first_parts + token, live, 0) + part) * HEADS + q_head
        tl.store(parts + place[:, None] * SIZE + lane, result, live[:, None])
        tl.store(log_weights + place, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["page_table_stride"])
def tiles_kernel(  # type: ignore[no-untyped-def]
    out, q, k, v, page_table, counts, tiles, ranked, first_parts, parts, log_weights,
    page_table_stride, q_stride, scale_log2, value_scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    NARROW: tl.constexpr, NARROW_STAGES: tl.constexpr,
    WIDE: tl.constexpr, WIDE_STAGES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    last = tl.load(counts) * KV_HEADS
    # Hoisted, both branches' constants would hold registers all the time.
    for work in tl.range(tl.program_id(0), last, tl.num_programs(0), disable_licm=True):
        tile, head = tiles + work // KV_HEADS * TILE_FIELDS, work % KV_HEADS
        of_head = tl.cast(head, tl.int64) * HEAD_STRIDE
        pages = page_table + tl.load(tile + 2).to(tl.int64) * page_table_stride
        if tl.load(tile + 1) * GROUP <= NARROW:
            _run_tile(
                tile, head, out, q, k + of_head, v + of_head, pages, ranked, first_parts, parts,
                log_weights, q_stride, scale_log2, value_scale, KV_HEADS * GROUP, GROUP, SIZE,
                PAGE, PAGE_STRIDE, SLOT_STRIDE, NARROW, KEYS, NARROW_STAGES,
            )  # fmt: skip
        else:
            _run_tile(
                tile, head, out, q, k + of_head, v + of_head, pages, ranked, first_parts, parts,
                log_weights, q_stride, scale_log2, value_scale, KV_HEADS * GROUP, GROUP, SIZE,
                PAGE, PAGE_STRIDE, SLOT_STRIDE, WIDE, KEYS, WIDE_STAGES,
            )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def join_kernel(  # type: ignore[no-untyped-def]
    out, counts, joins, first_parts, parts, log_weights, tokens,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    lane = tl.arange(0, SIZE)
    # A graph's padding goes on through routers and quantisers, so it must be finite.
    padding = tl.load(counts + 2) * HEADS
    for idle in range(padding + tl.program_id(0), tokens * HEADS, tl.num_programs(0)):
        tl.store(out + idle * SIZE + lane, 0.0)
    for work in range(tl.program_id(0), tl.load(counts + 1) * HEADS, tl.num_programs(0)):
        record, head = joins + work // HEADS * 2, work % HEADS
        token, count = tl.load(record).to(tl.int64), tl.load(record + 1)
        first = tl.load(first_parts + token)
        peak, total, mixed = -1e30, 0.0, tl.zeros([SIZE], tl.float32)
        for done in range(0, count, PARTS):
            index = done + tl.arange(0, PARTS)
            place, live = (first + index) * HEADS + head, index < count
            scores = tl.load(log_weights + place, live, -float("inf"))
            values = tl.load(parts + place[:, None] * SIZE + lane[None, :], live[:, None], 0.0)
            higher = tl.maximum(peak, tl.max(scores))
            weights, fade = tl.exp2(scores - higher), tl.exp2(peak - higher)
            mixed = mixed * fade + tl.sum(weights[:, None] * values.to(tl.float32), 0)
            peak, total = higher, total * fade + tl.sum(weights)
        tl.store(out + (token * HEADS + head) * SIZE + lane, mixed / total)
