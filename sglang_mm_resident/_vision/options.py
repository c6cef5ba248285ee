"""The options that change an image's or a clip's pixels, from the server and from a request."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt import status

_SIZE = ("shortest_edge", "longest_edge")
_SECTIONS = {"image": "images_kwargs", "video": "videos_kwargs"}


class Options(NamedTuple):
    # Transformers' `size`: the fewest and the most pixels.
    shortest_edge: float | None = None
    longest_edge: float | None = None
    # The same for an image. For a clip, they bound one frame.
    min_pixels: float | None = None
    max_pixels: float | None = None
    # SGLang's, for clips.
    total_pixels: float | None = None
    resized_height: float | None = None
    resized_width: float | None = None
    fps: float | None = None
    nframes: float | None = None
    min_frames: float | None = None
    max_frames: float | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


def unknown(settings: Mapping[str, Any]) -> set[str]:
    return set(settings) - {*Options._fields, "size", *_SECTIONS.values()}


def layered(base: Options, modality: str, *layers: Any) -> Options:
    """`base` under each of `layers`, such as a request's `mm_processor_kwargs`. The last wins."""
    for layer in filter(None, layers):
        settings = _mapping("processor options", layer)
        settings |= _mapping(_SECTIONS[modality], settings.get(_SECTIONS[modality]))
        size = _mapping("size", settings.get("size"))
        settings |= {name: size[name] for name in _SIZE if name in size}
        if unknown(settings):
            known = ", ".join(("size", *Options._fields[2:]))
            status.log_once(f"processor options other than {known} are ignored", logging.WARNING)
        found = {name: settings[name] for name in Options._fields if settings.get(name) is not None}
        for name, value in found.items():
            if type(value) not in (int, float) or not 0 < value < 2**53:
                raise Refusal("options", f"{name} must be a positive number, not {value!r:.40}.")
        if modality == "image":
            aliases = zip(("min_pixels", "max_pixels"), _SIZE, strict=True)
            found |= {edge: found[alias] for alias, edge in aliases if alias in found}
            found = {name: found[name] for name in _SIZE if name in found}
        elif "fps" in found and "nframes" in found:
            raise Refusal("options", "Give fps or nframes, not both.")
        elif "fps" in found or "nframes" in found:
            base = base._replace(fps=None, nframes=None)
        base = base._replace(**found)
    return base


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise Refusal("options", f"{name} must be an object, not {value!r:.40}.")
    return dict(value or {})
