"""SGLang's HTTP app with a top-level `mm_resident` in /server_info. Importing this adds it."""

import functools
from typing import Any

from sglang.srt.entrypoints import http_server

from sglang_mm_resident._errors import not_installed
from sglang_mm_resident._srt import status

app = http_server.app
_stock_server_info = http_server.server_info


@functools.wraps(_stock_server_info)  # FastAPI reads the parameters to pass from the signature
async def server_info(*args: Any, **kwargs: Any) -> Any:
    info = await _stock_server_info(*args, **kwargs)
    info["mm_resident"] = status.total([rank["mm_resident"] for rank in info["internal_states"]])
    return info


def _replace_route() -> None:
    """FastAPI keeps the handler that it was given, so hooking the function would do nothing."""
    routes = [r for r in app.routes if getattr(r, "endpoint", None) is _stock_server_info]
    if not routes:
        raise not_installed("the route /server_info does not exist")
    for route in routes:
        app.router.add_api_route(
            route.path, server_info, methods=route.methods, response_model=None
        )
        app.routes[app.routes.index(route)] = app.routes.pop()
    http_server.server_info = server_info  # /get_server_info calls it by name


_replace_route()
