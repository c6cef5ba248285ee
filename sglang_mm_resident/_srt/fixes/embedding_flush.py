"""A weight update must not leave the old weights' image embeddings, in SGLang's cache or ours."""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers import mm_schedule

from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._vision.runner import DraftVisionRunner, VisionRunner


def seams() -> list[Seam]:
    managers = "sglang.srt.managers"
    updater = f"{managers}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    return [
        Seam(f"{managers}.scheduler.Scheduler.flush_cache", _clear_before),
        Seam(f"{updater}.flush_cache_after_weight_update", _clear_before),
    ]


def _clear_before(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Even if the flush is then refused or was not asked for: the weights may have changed."""
    for kept in STATE.get(VisionRunner), STATE.get(DraftVisionRunner), mm_schedule.embedding_cache:
        if kept is not None:
            kept.clear()
    return original(*args, **kwargs)
