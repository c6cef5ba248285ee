"""No embedding outlives the weights that made it, and a sleeping server holds nothing of ours."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers import mm_schedule
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._vision.runner import DraftVisionRunner, VisionRunner
from sglang_mm_resident._vision.tower.tower import Towers


def seams() -> list[Seam]:
    managers = "sglang.srt.managers"
    updater = f"{managers}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    return [
        Seam(f"{managers}.scheduler.Scheduler.flush_cache", _flush),
        Seam(f"{updater}.release_memory_occupation", _sleep, uses=("recv_req",)),
        *(Seam(f"{updater}.{name}", _update) for name in ways_to_update()),
    ]


def ways_to_update() -> list[str]:
    """By their names, so that a new way is found too."""
    return [
        name
        for name in vars(SchedulerWeightUpdaterManager)
        if name.startswith("update_weights") or name.endswith("_weight_update")
    ]


def _clear() -> None:
    for kept in STATE.get(VisionRunner), STATE.get(DraftVisionRunner), mm_schedule.embedding_cache:
        if kept is not None:
            kept.clear()


def _flush(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    if flushed := original(*args, **kwargs):
        _clear()
    return flushed


def _update(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Even one that fails, or asks for no flush, may have changed the weights."""
    _clear()
    return original(*args, **kwargs)


def _sleep(original: Callable[..., Any], updater: Any, recv_req: Any) -> Any:
    reply = original(updater, recv_req)
    if getattr(reply, "success", True):  # the older SGLang raises where it refuses
        _clear()
        for tower in STATE.of(Towers).values():
            tower.release()
        torch.cuda.empty_cache()
    return reply
