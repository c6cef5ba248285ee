"""Talks to an OpenAI-style server, and tells a failed request from a lost server."""

import json
import math
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from sglang_mm_resident._control import authorization

from .. import endpoint
from ..errors import BenchError, note
from ..replay import LENGTH_FIELDS, ROUTE
from .records import Header, Server

_PASSING = (408, 429, 500, 502, 503, 504)
_BACKOFF = 1.0  # Waits 0, 2, 4, 8... seconds, or as long as Retry-After asks.


class RequestFailed(Exception):
    """This question got no response; others still may."""


class Client:
    def __init__(self, url: str, retries: int, timeout: float) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._timeout = timeout
        self._retry = Retry(
            total=retries,
            allowed_methods=None,
            status_forcelist=_PASSING,
            backoff_factor=_BACKOFF,
            raise_on_status=False,
        )

    def choose_model(self, wanted: str | None) -> str:
        models = endpoint.models(self.url)
        if wanted in models or (wanted is None and len(models) == 1):
            return wanted or models[0]
        raise BenchError(f"--model must name one of the models at {self.url}: {models}")

    def describe(self) -> tuple[dict[str, Any], Server]:
        """Our extension's report, if it runs, and the rest of what SGLang tells about itself."""
        try:
            info = endpoint.CONTROL.get(self.url, "/server_info")
        except BenchError as error:  # Another engine, or a proxy with only OpenAI's routes.
            note(f"warning: the server's flags go unrecorded: {error}")
            return {}, Server()
        return info.get("mm_resident") or {}, Server.from_info(info)

    def ask(self, request: dict[str, Any], run: Header) -> dict[str, Any]:
        """Returns a record's fields for the response."""
        length = {} if request.keys() & LENGTH_FIELDS else {"max_tokens": run.max_tokens}
        body = {"model": run.model, "temperature": 0, **length, **request, **run.extra_body}
        try:
            # A session is not thread-safe, and a connection costs little beside a generation.
            with requests.Session() as session:
                session.mount(self.url, HTTPAdapter(max_retries=self._retry))
                reply = session.post(
                    self.url + ROUTE, json=body, headers=authorization(), timeout=self._timeout
                )
        except requests.RequestException as error:
            endpoint.models(self.url)  # Ends the run if the server is gone.
            raise RequestFailed(_root_cause(error)) from error
        if reply.status_code in (401, 403, 404, 405):
            raise BenchError(f"{self.url} refuses chat requests: {_describe(reply)}")
        if not reply.ok:
            raise RequestFailed(_describe(reply))
        return _completion(reply)


def _completion(reply: requests.Response) -> dict[str, Any]:
    try:
        choice = json.loads(reply.content)["choices"][0]
        # Content is null when a reasoning model runs out of tokens while thinking.
        text, finish_reason = choice["message"]["content"] or "", choice.get("finish_reason")
        steps = (choice.get("meta_info") or {}).get("output_top_logprobs") or []
        logprobs = [
            {token: p for p, token, *_ in top if p is not None and math.isfinite(p)}
            for top in steps
        ]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise RequestFailed(f"not a chat completion: {_describe(reply)}") from None
    if not isinstance(text, str):
        raise RequestFailed(f"the content is not text: {_describe(reply)}")
    if finish_reason in ("abort", "error"):
        raise RequestFailed(f"the server gave up on the request ({finish_reason})")
    tokens = choice.get("response_token_ids") or []
    return {
        "response": text,
        "finish_reason": finish_reason,
        "tokens": tokens,
        "logprobs": logprobs,
    }


def _describe(reply: requests.Response) -> str:
    return f"HTTP {reply.status_code} {' '.join(reply.text.split())[:300]}".strip()


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return f"{type(error).__name__}: {str(error).strip()[:200]}"
