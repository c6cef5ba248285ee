"""Lets an item of /generate bring our options. SGLang's schema refuses the keys that it lacks."""

from collections.abc import Callable
from typing import Any

from sglang.srt.entrypoints import http_server

from sglang_mm_resident._srt.media.processor import ResidentProcessor
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._vision.options import NAMES

_UNCHECKED = {"url", "preprocess_kwargs", *NAMES}


def _check(original: Callable[[Any], str | None], body: Any) -> str | None:
    processor = http_server.get_global_state().tokenizer_manager.mm_processor
    if not isinstance(processor, ResidentProcessor):
        return original(body)
    served = (f"{modality}_data" for modality in processor.modalities)
    return original(body | {name: _plain(body[name]) for name in served if name in body})


def _plain(items: Any) -> list[Any]:
    """As one list, since the schema has no clip that is a list of frames."""
    if isinstance(items, list):
        return [plain for item in items for plain in _plain(item)]
    if not isinstance(items, dict):
        return [items]
    rest = {name: value for name, value in items.items() if name not in _UNCHECKED}
    return [rest, *_plain(items.get("url"))]


def seams() -> list[Seam]:
    return [Seam("sglang.srt.entrypoints.http_server.generate_contract_error", _check, ("body",))]
