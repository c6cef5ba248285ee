"""Installs the front process's hooks, and makes every worker prove that its own took hold."""

import functools
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry

from sglang_mm_resident._errors import LaunchError, not_installed
from sglang_mm_resident._srt import media
from sglang_mm_resident._srt.seams import Seam, require
from sglang_mm_resident._srt.seams import register as register_seams

_ENGINE = "sglang.srt.entrypoints.engine"


def require_worker_seams() -> None:
    """SGLang logs and swallows a hook's errors, so look for ourselves."""
    load_plugins()
    try:
        from sglang_mm_resident._srt import worker
    except (ImportError, AttributeError) as error:
        raise not_installed(str(error)) from error
    require(worker.seams())


def _run_checked_worker(run_scheduler: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        require_worker_seams()
    except (LaunchError, SystemExit) as error:
        print(error, file=sys.stderr, flush=True)
        parent = multiprocessing.parent_process()
        if parent is not None and parent.pid is not None and parent.pid == os.getppid():
            os.kill(parent.pid, signal.SIGQUIT)  # how SGLang's workers stop a launch
        sys.exit(1)
    run_scheduler(*args, **kwargs)


def _launch_checked_workers(
    original: Callable[..., Any], *args: Any, run_scheduler_process_func: Any, **kwargs: Any
) -> Any:
    checked = functools.partial(_run_checked_worker, run_scheduler_process_func)
    return original(*args, run_scheduler_process_func=checked, **kwargs)


@functools.cache
def _register_front() -> list[Seam]:
    try:
        from sglang_mm_resident._srt.front import server_info, tokenizer
    except (ImportError, AttributeError) as error:
        raise not_installed(str(error)) from error

    server_info.replace_route()
    launch = Seam(
        f"{_ENGINE}.Engine._launch_subprocesses",
        _launch_checked_workers,
        uses=("run_scheduler_process_func",),
    )
    front = [launch, *server_info.seams(), *tokenizer.seams()]
    register_seams(front)
    return front


def require_front_seams() -> None:
    front = _register_front()
    HookRegistry.apply_hooks()
    require(front)


def _resolve(original: Callable[..., None], server_args: Any) -> None:
    """Resolving sets variables that SGLang's modules read on import, so import none before it."""
    if server_args.device == "cpu":
        from sglang_mm_resident._srt.front import cpu_platform

        cpu_platform.adopt_late()
    media.before_resolving(server_args)
    original(server_args)
    if multiprocessing.parent_process() is None or _ENGINE in sys.modules:
        require_front_seams()


def seams() -> list[Seam]:
    return [Seam("sglang.srt.server_args.ServerArgs.resolve_once", _resolve)]


def register() -> None:
    register_seams(seams())
    # `sglang.Engine` resolves its arguments only when it is already launching its workers.
    if _ENGINE in sys.modules:
        _register_front()
