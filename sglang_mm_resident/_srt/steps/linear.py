"""The states that linear layers save while decoding, for the prefix cache.

SGLang works out each one's length from a count of visits. With runs, we note it at the launch.
"""

import sys
from typing import Any, NamedTuple

from sglang.srt.managers.schedule_batch import set_mamba_track_indices_from_reqs
from sglang.srt.mem_cache.kv.advance import TrackingAdvance
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.runtime_context import get_exec, mamba_track_grid

from sglang_mm_resident._engine.plan import Plan


class Save(NamedTuple):
    req: Any
    length: int
    buffer: int  # a request has two, and they take turns


def save_every(batch: Any) -> int | None:
    saves = get_exec().mamba.enable_mamba_decode_tracking
    return mamba_track_grid(batch.tree_cache.page_size) if saves else None


def longest_run(batch: Any) -> int:
    """Two runs may be unprocessed, and must not save twice in one buffer."""
    return (save_every(batch) or sys.maxsize) // 2


def take_over(batch: Any) -> list[Save]:
    """Those of a decode step that SGLang prepared."""
    if batch.mamba_track_mask_cpu is None:
        return []
    rows = zip(batch.reqs, batch.seq_lens_cpu.tolist(), batch.mamba_track_mask_cpu, strict=True)
    saves = [Save(req, length, req.kv.mamba_next_track_idx) for req, length, due in rows if due]
    _hide_from_stock(batch)
    return saves


def follow(rows: Any, plan: Plan) -> list[Save]:
    """Readies a run's rows to save their states, and says which will."""
    rows.mamba_track_seqlens = rows.mamba_track_seqlens_cpu = None
    rows.mamba_prefill_track_mask_cpu = rows.mamba_track_mask = rows.mamba_track_indices = None
    if not (every := save_every(rows)):
        return []
    set_mamba_track_indices_from_reqs(rows)
    _hide_from_stock(rows)
    lengths = plan.lengths_at(plan.steps) // every * every
    return [
        Save(rows.reqs[row], int(lengths[row]), rows.reqs[row].kv.mamba_next_track_idx)
        for row in (lengths > plan.lengths).nonzero()[0]
    ]


def file(save: Save, batch: Any) -> None:
    table = batch.req_to_token_pool
    saved = TrackingAdvance(
        boundary=save.length,
        last_position=save.buffer,
        next_position=table.get_mamba_ping_pong_other_idx(save.buffer),
        preserve_previous=True,
    )
    kv_storage_of(table, batch.token_to_kv_pool_allocator).advance(save.req, tracking=saved)


def _hide_from_stock(batch: Any) -> None:
    batch.mamba_track_mask_cpu = batch.mamba_track_mask_next_cpu = [False] * len(batch.reqs)
    batch.mamba_decode_batch_idx_cpu = [req.decode_batch_idx for req in batch.reqs]
