"""What runs in the launching process: it makes every worker prove that our hooks took hold."""

import functools
import importlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from sglang.srt.plugins import load_plugins

from sglang_mm_resident._errors import LaunchError, not_installed
from sglang_mm_resident._srt.seams import Seam, install, require

_HTTP_APP = "sglang_mm_resident._srt.front.http_app"


def require_worker_seams() -> None:
    """SGLang logs and swallows a plugin's errors, so look for ourselves."""
    load_plugins()
    try:
        from sglang_mm_resident._srt import worker
    except (ImportError, AttributeError) as error:
        raise not_installed(str(error)) from error
    require(worker.seams())


def _run_checked_worker(run_scheduler: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        require_worker_seams()
    except LaunchError as error:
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
def _hook_server() -> None:
    launch = Seam(
        "sglang.srt.entrypoints.engine.Engine._launch_subprocesses",
        _launch_checked_workers,
        uses=("run_scheduler_process_func",),
    )
    install([launch])
    require([launch])
    importlib.import_module(_HTTP_APP)
    # Extra tokenizer workers import the app by this name, and may load no plugins.
    os.environ.setdefault("SGLANG_HTTP_SERVER_APP_PATH", f"{_HTTP_APP}:app")


def _hook_server_once_resolved(original: Callable[..., None], server_args: Any) -> None:
    """Resolving sets variables that SGLang's modules read on import, so import none before it."""
    original(server_args)
    if multiprocessing.parent_process() is None:
        _hook_server()


def seams() -> list[Seam]:
    return [Seam("sglang.srt.server_args.ServerArgs.resolve_once", _hook_server_once_resolved)]
