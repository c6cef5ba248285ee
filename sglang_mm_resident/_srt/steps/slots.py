"""Books a run's decode steps with SGLang: their KV slots, and the rows' new lengths."""

import copy
from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.capacity import check_decode_capacity
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from sglang_mm_resident._engine.plan import Plan
from sglang_mm_resident._srt.steps import counters


def room(req: Any) -> int:
    """The tokens that it may still get, after those of every step that has been launched.

    SGLang keeps `max_new_tokens` within the context, so this keeps a run there too.
    """
    launched = req.kv.kv_committed_len + 1 - len(req.origin_input_ids)
    return req.sampling_params.max_new_tokens - launched


def unfinished_prompt(batch: Any) -> Any:
    """The one request that has no token after this step, if any, and so sits a run out."""
    return None if batch.forward_mode.is_decode() else batch.chunked_req


def plan_for(batch: Any, reqs: list[Any], steps: int) -> Plan | None:
    """That many steps after the booked one. None if no row wants one, or the cache is full."""
    rows = np.array([(r.kv.req_pool_idx, r.kv.kv_committed_len, room(r)) for r in reqs]).T
    if not (counts := rows[2].clip(0, steps)).any():
        return None
    plan = Plan(rows[0], rows[1], counts, batch.seq_lens.device)
    if not _fits(batch, plan):
        counters.SINGLE_STEPS.add("memory")
        return None
    return plan


def _fits(batch: Any, plan: Plan) -> bool:
    allocator = batch.token_to_kv_pool_allocator
    tokens = plan.pages_needed(allocator.page_size) * allocator.page_size
    return check_decode_capacity(batch.tree_cache, allocator, num_tokens=tokens)


def extend(scheduler: Any, batch: Any, plan: Plan) -> tuple[Any, torch.Tensor]:
    """Moves `batch` to the end of the run, but for its unfinished prompt.

    Returns the others as a decode batch, and their new slots.
    """
    rows = copy.copy(batch)
    added = plan.rows[2]
    counts = torch.from_numpy(plan.counts)
    if len(counts) < len(batch.reqs):
        gap = batch.reqs.index(unfinished_prompt(batch))
        rows.filter_batch(keep_indices=[row for row in range(len(batch.reqs)) if row != gap])
        added, counts = (torch.cat([x[:gap], x.new_zeros(1), x[gap:]]) for x in (added, counts))
    # New tensors, as the step in flight reads the old ones.
    batch.seq_lens, batch.seq_lens_cpu = batch.seq_lens + added, batch.seq_lens_cpu + counts
    batch.orig_seq_lens, batch.seq_lens_sum = batch.orig_seq_lens + added.int(), None

    if not rows.forward_mode.is_decode():
        rows.forward_mode, rows.chunked_req, rows.decoding_reqs = ForwardMode.DECODE, None, None
        rows.mamba_cow_src_indices = rows.mamba_cow_dst_indices = rows.mamba_clear_indices = None
        rows.extend_input_logprob_token_ids = None
    scheduler._set_sampling_launch_state(rows)
    rows.sampling_info = rows.sampling_info.copy_for_forward()
    batch.decode_rows = rows.decode_rows  # the next visit's, unless its rows change

    cache_slots = _allocate(rows, plan)
    rows.req_to_token_pool.write(tuple(plan.new_keys), cache_slots.int())
    for req, count in zip(rows.reqs, plan.counts.tolist(), strict=True):
        req.kv.allocate_decode(count)
    return rows, cache_slots


def _allocate(rows: Any, plan: Plan) -> torch.Tensor:
    total = int(plan.counts.sum())
    if rows.token_to_kv_pool_allocator.page_size == 1:
        return allocation.alloc_token_slots(rows.tree_cache, total)
    starts, ends = (torch.from_numpy(x) for x in (plan.lengths, plan.lengths_at(plan.steps)))
    last = rows.req_to_token_pool.req_to_token[rows.req_pool_indices, plan.starts - 1].long()
    return allocation.alloc_paged_token_slots_extend(
        rows.tree_cache, plan.starts, starts, plan.ends, ends, last, total, rows.req_pool_indices
    )
