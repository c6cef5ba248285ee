"""What runs in each process that tokenizes: the launching one, or every tokenizer worker."""

import logging
import os
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_parallel, get_serving

from sglang_mm_resident._srt import media, metrics, requests, status
from sglang_mm_resident._srt.fixes import update_flush
from sglang_mm_resident._srt.front import shared_counts
from sglang_mm_resident._srt.seams import Seam

# Each has `front_seams()`.
FEATURES = (requests, media, update_flush)

_APP_VARIABLE, _APP = "SGLANG_HTTP_SERVER_APP_PATH", "sglang_mm_resident._srt.front.http_app:app"
_folders: list[object] = []  # each is removed when this process ends


def _counts_are_shared() -> bool:
    """The data-parallel controller counts too."""
    return get_serving().tokenizer_worker_num > 1 or get_parallel().num_dp_ranks > 1


def _start_workers(original: Callable[..., Any], engine: type, *args: Any, **kwargs: Any) -> Any:
    if _counts_are_shared():
        _folders.append(shared_counts.make_folder())
    return original(engine, *args, **kwargs)


def _start_manager(original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
    shared_counts.start(shared=_counts_are_shared())
    original(manager, *args, **kwargs)
    if manager.enable_metrics:
        metrics.Exporter(manager.metrics_collector, lambda: dict(status.counts)).start()


def _start_router(original: Callable[..., None], router: Any, *args: Any, **kwargs: Any) -> None:
    """There is a router only if tokenizer workers are about to start."""
    if not _folders:  # Ray starts the schedulers its own way
        _folders.append(shared_counts.make_folder())
    if os.environ.setdefault(_APP_VARIABLE, _APP) != _APP:
        status.log_once(
            f"with {_APP_VARIABLE} set, your app must call load_plugins()", logging.WARNING
        )
    original(router, *args, **kwargs)


def seams() -> list[Seam]:
    managers = "sglang.srt.managers"
    return [
        Seam("sglang.srt.entrypoints.engine.Engine._launch_scheduler_processes", _start_workers),
        Seam(f"{managers}.tokenizer_manager.TokenizerManager.__init__", _start_manager),
        Seam(f"{managers}.multi_tokenizer_mixin.MultiTokenizerRouter.__init__", _start_router),
        *(seam for feature in FEATURES for seam in feature.front_seams()),
    ]
