"""Finds a router's workers, and whether a request's salt and media options reach them."""

import base64
from collections.abc import Iterator
from typing import Any

from sglang_mm_resident._check.rollout import NoReport
from sglang_mm_resident._control import Control

_CHAT = "/v1/chat/completions"
# Each probe has a value that a worker refuses in these words, so it needs no room in a cache or
# a batch, and it does not matter which worker gets it.
_BAD_SALT, _SALT_REFUSED = ["a", "list"], "cache_salt should be a string for a single request"
_BAD_OPTIONS, _OPTIONS_REFUSED = {"max_pixels": -1}, "max_pixels must be a positive number"
_IMAGE = "data:image/x-portable-pixmap;base64," + base64.b64encode(
    b"P6 32 32 255\n" + bytes(32 * 32 * 3)
).decode("ascii")


def workers(url: str) -> dict[str, str] | None:
    """Each worker's model by its address, or None if `url` is no router."""
    response = Control(NoReport).call("GET", url, "/workers")
    try:
        listed = response.json()["workers"]
        # A router that addresses data-parallel ranks lists each as URL@RANK.
        found = {one["url"].rsplit("@", 1)[0]: one["model_id"] for one in listed}
    except (ValueError, LookupError, TypeError):
        return None
    if not found:
        raise NoReport(f"the router at {url} has no workers")
    return dict(sorted(found.items()))


def faults(url: str, model: str, media: bool) -> Iterator[str]:
    """`media` says whether we serve that model's images."""
    for field, route, body, refusal in _probes(media):
        response = Control(NoReport).call("POST", url, route, {"model": model, **body})
        if response.ok:
            harm = "tenants share caches" if field == "cache_salt" else "media gets default sizes"
            yield f"the router drops {field} from {route}, so {harm}."
        elif refusal not in response.text:
            yield (
                f"cannot tell whether the router passes on {field}: {route} gave "
                f"HTTP {response.status_code}, {response.text[:200]!r}."
            )


def _probes(media: bool) -> Iterator[tuple[str, str, dict[str, Any], str]]:
    def chat(content: Any, **fields: Any) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, **fields}

    def image(**fields: Any) -> list[dict[str, Any]]:
        return [{"type": "image_url", "image_url": {"url": _IMAGE, **fields}}]

    plain = {"text": "Hi", "sampling_params": {"max_new_tokens": 1}, "cache_salt": _BAD_SALT}
    yield "cache_salt", "/generate", plain, _SALT_REFUSED
    yield "cache_salt", _CHAT, chat("Hi", cache_salt=_BAD_SALT), _SALT_REFUSED
    if media:
        whole = chat(image(), mm_processor_kwargs=_BAD_OPTIONS)
        yield "mm_processor_kwargs", _CHAT, whole, _OPTIONS_REFUSED
        own = chat(image(preprocess_kwargs=_BAD_OPTIONS))
        yield "preprocess_kwargs", _CHAT, own, _OPTIONS_REFUSED
