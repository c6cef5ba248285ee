"""Spares a prompt's small pieces the bookkeeping that SGLang does for each of its large chunks."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from sglang_mm_resident._engine.pace import Pace
from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE

# Shorter than one of stock's chunks takes, so routers hear from us no less often.
SECONDS_A_REPORT = 0.03


def seams() -> list[Seam]:
    scheduler = "sglang.srt.managers.scheduler.Scheduler"
    return [
        Seam(f"{scheduler}.stash_chunked_request", _cache_by_chunks, uses=("req",)),
        Seam(f"{scheduler}.publish_load_snapshot", _report_by_time, uses=("force",)),
    ]


def _cache_by_chunks(original: Callable[..., None], scheduler: Any, req: Any) -> None:
    """The prefix cache gets a prompt at its end, and once a chunk, as on stock."""
    cache, uncached = scheduler.tree_cache, req.extend_end - req.kv.cache_protected_len
    # A linear layer's state is lost unless it is cached at once, and a window's keys must be freed.
    plain = not (cache.supports_mamba() or scheduler.is_hybrid_swa)
    if _mixing(scheduler) and plain and uncached < scheduler.chunked_prefill_size:
        req.prefix_len = req.extend_end
    else:
        original(scheduler, req)


def _report_by_time(original: Callable[..., Any], scheduler: Any, force: bool = False) -> Any:
    # A scheduler that has just gone idle may sleep, so that report cannot wait.
    if force and not scheduler._sched_idled and (pace := _mixing(scheduler)):
        force = perf_counter() - pace.reported_at > SECONDS_A_REPORT
        if force:
            pace.reported_at = perf_counter()
    return original(scheduler, force)


def _mixing(scheduler: Any) -> Pace | None:
    last = scheduler.last_batch
    return STATE[Runner].pace if last is not None and last.decoding_reqs else None
