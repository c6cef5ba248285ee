"""How a scheduler tells of itself: in the log when it starts, in /metrics and in /server_info."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_parallel

from sglang_mm_resident import __version__
from sglang_mm_resident._srt import metrics, status
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._state.deltas import pool_of

logger = logging.getLogger(__name__)

_UPLOADED = status.Counter("deltas_uploaded", "Position deltas copied to the device")


def _uploaded(scheduler: Any) -> int:
    pool = pool_of(scheduler.req_to_token_pool)
    return pool.uploaded if pool else 0


def _announce(original: Callable[..., Any], scheduler: Any) -> Any:
    """SGLang asks for this once, when the scheduler is ready."""
    parallel, context = get_parallel(), scheduler.metrics_collector_context
    if not (parallel.tp_rank or parallel.pp_rank or parallel.dp_rank):
        states = (f"{name} {'on' if on else 'off'}" for name, on in status.states().items())
        backend = status.facts.get("backend")
        logger.info("sglang-mm-resident %s, on %s: %s", __version__, backend, ", ".join(states))
    # The other ranks of a replica repeat this one's work, and /server_info leaves them out too.
    if context.enable_metrics and context.is_stats_logging_rank and not parallel.pp_rank:
        exporter = metrics.Exporter(
            context.collector, lambda: {**status.counts, _UPLOADED.name: _uploaded(scheduler)}
        )
        exporter.export_identity()
        exporter.start()
    return original(scheduler)


def _report(original: Callable[..., Any], scheduler: Any, recv_req: Any) -> Any:
    reply = original(scheduler, recv_req)
    reply.internal_state["mm_resident"] = status.snapshot(_uploaded(scheduler))
    return reply


def seams() -> list[Seam]:
    scheduler = "sglang.srt.managers.scheduler.Scheduler"
    return [
        Seam(f"{scheduler}.get_init_info", _announce),
        Seam(f"{scheduler}.get_internal_state", _report),
    ]
