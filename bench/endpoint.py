"""Talks to a running server's control routes."""

from typing import Any

from sglang_mm_resident._control import Control

from .errors import BenchError

CONTROL = Control(BenchError)
# These differ between any two servers, and have no bearing on speed.
_INCIDENTAL = {
    *("host", "base_gpu_id", "random_seed", "api_key", "admin_api_key", "served_model_name"),
    *("launch_command", "startup_time", "internal_states", "mm_resident"),
}


def server_info(url: str) -> dict[str, Any]:
    info = CONTROL.get(url, "/server_info")
    if not {"model_path", "tokenizer_path", "version"} <= info.keys():
        raise BenchError(f"{url} is not an SGLang server: its /server_info names no model")
    return info


def models(url: str) -> list[str]:
    response = CONTROL.call("GET", url, "/v1/models")
    try:
        first, *rest = (str(model["id"]) for model in response.json()["data"])
        return [first, *rest]
    except (ValueError, LookupError, TypeError) as error:
        raise BenchError(
            f"{url} is not a ready, OpenAI-compatible server: /v1/models gave HTTP "
            f"{response.status_code}, {response.text[:80]!r}"
        ) from error


def differing_settings(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Names only, since a value may be a secret."""
    names = (first.keys() | second.keys()) - _INCIDENTAL
    names = {name for name in names if name.rpartition("_")[2] != "port"}
    return sorted(name for name in names if first.get(name) != second.get(name))


def command(url: str, route: str, body: object = None) -> None:
    response = CONTROL.call("POST", url, route, body)
    if not response.ok:
        raise BenchError(f"{route} gave HTTP {response.status_code}: {response.text[:200]}")
