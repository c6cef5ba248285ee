"""The options that change an image's or a clip's pixels, from the server and from a request."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from sglang_mm_resident._errors import Refusal

logger = logging.getLogger(__name__)

_SIZE = ("shortest_edge", "longest_edge")
_PIXELS = ("min_pixels", "max_pixels")
_RESIZED = ("resized_height", "resized_width")
_WHOLE = (*_RESIZED, "nframes", "min_frames", "max_frames")
_SECTIONS = {"image": "images_kwargs", "video": "videos_kwargs"}
# Each option that asks for at least so much, and the one that bounds it.
_FLOORS = (_SIZE, _PIXELS, ("min_frames", "max_frames"), ("nframes", "max_frames"))
_CEILINGS = ("longest_edge", "max_pixels", "total_pixels", "max_frames")
_MAX_ASPECT = 200


class Options(NamedTuple):
    # Transformers' `size`: the fewest and the most pixels.
    shortest_edge: float
    longest_edge: float
    # The rest are for clips. These two bound one frame.
    min_pixels: float | None = None
    max_pixels: float | None = None
    total_pixels: float | None = None
    resized_height: int | None = None
    resized_width: int | None = None
    fps: float | None = None
    nframes: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None


def unknown(settings: Mapping[str, Any]) -> set[str]:
    return set(settings) - {*Options._fields, "size", *_SECTIONS.values()}


def configured(own: Options, modality: str, side: int, settings: Any) -> Options:
    """The checkpoint's `own` under the operator's `settings`, which may raise any limit."""
    given = _parsed(settings, modality)
    if "nframes" in given:
        given.setdefault("max_frames", given["nframes"])
    if "resized_height" in given:
        rows, columns = (max(round(given[name] / side), 1) for name in _RESIZED)
        given.setdefault("max_pixels", rows * columns * side**2)
    for floor, ceiling in _FLOORS:
        if floor in given and ceiling not in given and (most := getattr(own, ceiling)):
            given[ceiling] = max(most, given[floor])
    return _floors_lowered(_over(own, given))


def layered(base: Options, modality: str, *layers: Any) -> Options:
    """The server's `base` under a request's `layers`. The last wins, but none raises a limit."""
    options = base
    for layer in filter(None, layers):
        options = _over(options, _parsed(layer, modality))
    for name in _CEILINGS:
        if (most := getattr(base, name)) and getattr(options, name) > most:
            _warn_once(f"a request's {name} is held to the server's; --mm-process-config sets that")
            options = options._replace(**{name: most})
    return _floors_lowered(options)


def _over(base: Options, given: dict[str, Any]) -> Options:
    return (base._replace(nframes=None) if "fps" in given else base)._replace(**given)


def _floors_lowered(options: Options) -> Options:
    for floor, ceiling in _FLOORS:
        if (most := getattr(options, ceiling)) and (getattr(options, floor) or 0) > most:
            options = options._replace(**{floor: most})
    return options


def _parsed(layer: Any, modality: str) -> dict[str, Any]:
    settings = _mapping("processor options", layer)
    settings |= _mapping(_SECTIONS[modality], settings.get(_SECTIONS[modality]))
    size = _mapping("size", settings.get("size"))
    settings |= {name: size[name] for name in _SIZE if name in size}
    if unknown(settings):
        known = ", ".join(("size", *Options._fields[2:]))
        _warn_once(f"processor options other than {known} are ignored")
    names = [name for name in Options._fields if settings.get(name) is not None]
    given = {name: _number(name, settings[name]) for name in names}
    _require_consistent(given)
    if modality == "video":
        return given
    given |= {edge: given[name] for name, edge in zip(_PIXELS, _SIZE, strict=True) if name in given}
    return {name: given[name] for name in _SIZE if name in given}


def _number(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < 2**53:
        raise Refusal("options", f"{name} must be a positive number, not {value!r:.40}.")
    if name in _WHOLE and value != int(value):
        raise Refusal("options", f"{name} must be a whole number, not {value}.")
    if name != "fps" and value < 1:
        raise Refusal("options", f"{name} counts pixels, so it must be 1 or more, not {value}.")
    return int(value) if value == int(value) else value  # 2.0 and 2 must give one cache key


def _require_consistent(given: dict[str, Any]) -> None:
    if "fps" in given and "nframes" in given:
        raise Refusal("options", "Give fps or nframes, not both.")
    for floor, ceiling in _FLOORS:
        if floor in given and ceiling in given and given[floor] > given[ceiling]:
            values = f"{floor} ({given[floor]}) is above {ceiling} ({given[ceiling]})."
            raise Refusal("options", values)
    if sides := [given[name] for name in _RESIZED if name in given]:
        if len(sides) == 1:
            raise Refusal("options", "Give resized_height and resized_width together.")
        if max(sides) > _MAX_ASPECT * min(sides):
            raise Refusal(
                "options", f"resized_height and resized_width differ over {_MAX_ASPECT}-fold."
            )


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping | None):
        raise Refusal("options", f"{name} must be an object, not {value!r:.40}.")
    return dict(value or {})


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("mm_resident: %s", message)
