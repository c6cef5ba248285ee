"""Spares an HTTP server's event loop the work that each request would otherwise cause."""

import gc
from collections.abc import Callable
from typing import Any

from sglang.srt.entrypoints import http_server

from sglang_mm_resident._srt.seams import Seam

_BUSY_ROUTES = ("/v1/chat/completions", "/v1/completions", "/generate")
# Python collects each time 700 more objects are alive, which a few requests in flight make.
# The later two are lowered in step: garbage may hold a request's files, and must not wait longer.
_THRESHOLDS = (4000, 1, 10)


def _start(original: Callable[..., None], global_state: Any) -> None:
    original(global_state)
    # The key check and the router each try every route in turn. None other matches these paths.
    http_server.app.routes.sort(key=lambda route: getattr(route, "path", "") not in _BUSY_ROUTES)
    if not global_state.tokenizer_manager.server_args.gc_threshold:
        gc.set_threshold(*_THRESHOLDS)


def seams() -> list[Seam]:
    return [Seam("sglang.srt.entrypoints.http_server.set_global_state", _start, ("global_state",))]
