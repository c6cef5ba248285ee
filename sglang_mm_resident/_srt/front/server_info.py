"""Adds a top-level `mm_resident` to /server_info and to `Engine.get_server_info()`."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.entrypoints import http_server

from sglang_mm_resident import __version__, _switches
from sglang_mm_resident._errors import not_installed
from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.front import shared_counts
from sglang_mm_resident._srt.seams import Seam


def _with_ours(info: dict[str, Any]) -> dict[str, Any]:
    schedulers = [rank["mm_resident"] for rank in info["internal_states"]]
    fronts = [status.nested(status.facts), *map(status.nested, shared_counts.of_every_worker())]
    identity = {"version": __version__, "switches": _switches.values()}
    return info | {"mm_resident": identity | status.total([*schedulers, *fronts])}


def replace_route() -> None:
    """FastAPI keeps the handler that it was given, so hooking the function would do nothing."""
    app, stock = http_server.app, http_server.server_info

    @functools.wraps(stock)  # FastAPI reads the parameters to pass from the signature
    async def server_info(*args: Any, **kwargs: Any) -> Any:
        return _with_ours(await stock(*args, **kwargs))

    routes = [route for route in app.routes if getattr(route, "endpoint", None) is stock]
    if not routes:
        raise not_installed("the route /server_info does not exist")
    for route in routes:
        app.router.add_api_route(
            route.path, server_info, methods=route.methods, response_model=None
        )
        app.routes[app.routes.index(route)] = app.routes.pop()
    http_server.server_info = server_info  # /get_server_info calls it by name


def _engine_info(original: Callable[..., dict[str, Any]], engine: Any) -> dict[str, Any]:
    return _with_ours(original(engine))


def seams() -> list[Seam]:
    return [Seam("sglang.srt.entrypoints.engine.Engine.get_server_info", _engine_info)]
