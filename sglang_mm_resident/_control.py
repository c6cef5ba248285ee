"""Calls a running server's control routes, for `check` and for the benchmarks."""

import os
from dataclasses import dataclass
from typing import Any

import requests

_TIMEOUT_S = 60


def authorization() -> dict[str, str]:
    key = os.environ.get("OPENAI_API_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


@dataclass(frozen=True)
class Control:
    failure: type[Exception]  # what the calling command reports without a traceback

    def call(self, method: str, url: str, route: str, body: object = None) -> requests.Response:
        try:
            response = requests.request(
                method, url + route, json=body, headers=authorization(), timeout=_TIMEOUT_S
            )
        except requests.Timeout as error:
            raise self.failure(f"{url} did not answer {route} within {_TIMEOUT_S} s") from error
        except requests.RequestException as error:
            raise self.failure(
                f"no server answers at {url}: it is not running, or the address or port is wrong"
            ) from error
        if response.status_code in (401, 403):
            raise self.failure(f"{url} refused us: set OPENAI_API_KEY to its --api-key")
        return response

    def get(self, url: str, route: str) -> dict[str, Any]:
        response = self.call("GET", url, route)
        try:
            body = response.json() if response.ok else None
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise self.failure(
                f"{url} is not a working SGLang server: {route} gave HTTP {response.status_code}, "
                f"{response.text[:80]!r}"
            )
        return body
