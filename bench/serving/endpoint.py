"""Talks to a running server's control routes."""

import os
from typing import Any

import requests

from ..errors import BenchError

# These differ between any two servers, and have no bearing on speed.
_INCIDENTAL = {
    *("host", "base_gpu_id", "random_seed", "api_key", "admin_api_key", "served_model_name"),
    *("launch_command", "startup_time", "internal_states", "mm_resident"),
}


def server_info(url: str) -> dict[str, Any]:
    info = _get(url, "/server_info")
    if not {"model_path", "tokenizer_path", "version"} <= info.keys():
        raise BenchError(f"{url} is not an SGLang server: its /server_info names no model")
    return info


def reads_images(url: str) -> bool:
    return bool(_get(url, "/model_info").get("has_image_understanding"))


def differing_settings(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Names only, since a value may be a secret."""
    names = (first.keys() | second.keys()) - _INCIDENTAL
    names = {name for name in names if name.rpartition("_")[2] != "port"}
    return sorted(name for name in names if first.get(name) != second.get(name))


def command(url: str, route: str, body: object = None) -> None:
    response = _call("POST", url, route, body)
    if not response.ok:
        raise BenchError(f"{route} gave HTTP {response.status_code}: {response.text[:200]}")


def authorization() -> dict[str, str]:
    key = os.environ.get("OPENAI_API_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _call(method: str, url: str, route: str, body: object = None) -> requests.Response:
    headers = authorization()
    try:
        response = requests.request(method, url + route, json=body, headers=headers, timeout=60)
    except requests.Timeout as error:
        raise BenchError(f"{url} did not answer {route} within 60 s") from error
    except requests.RequestException as error:
        raise BenchError(
            f"no server answers at {url}: it is not running, or the address or port is wrong"
        ) from error
    if response.status_code in (401, 403):
        raise BenchError(f"{url} refused us: set OPENAI_API_KEY to its --api-key")
    return response


def _get(url: str, route: str) -> dict[str, Any]:
    response = _call("GET", url, route)
    try:
        body = response.json() if response.ok else None
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise BenchError(
            f"{url} is not a working SGLang server: {route} gave HTTP {response.status_code}, "
            f"{response.text[:80]!r}"
        )
    return body
