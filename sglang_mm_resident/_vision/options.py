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
# GLM's, each with the option that says the same in pixels.
_IN_TOKENS = {"max_tokens_per_frame": "max_pixels", "max_image_tokens": "total_pixels"}
_OTHER_SPELLINGS = {"num_frames": "nframes", "total_max_pixels": "total_pixels"}
_WHOLE = (*_RESIZED, *_IN_TOKENS, "nframes", "num_frames", "min_frames", "max_frames")
_SECTIONS = {"image": "images_kwargs", "video": "videos_kwargs"}
# Each option that asks for at least so much, and the one that bounds it.
_FLOORS = (_SIZE, _PIXELS, ("min_frames", "max_frames"), ("nframes", "max_frames"))
_CEILINGS = ("longest_edge", "max_pixels", "total_pixels", "max_frames")
_MAX_ASPECT = 200
UNBOUNDED = 2**53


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


_NUMBERS = (*Options._fields, *_IN_TOKENS, *_OTHER_SPELLINGS)
NAMES = frozenset((*_NUMBERS, "size"))


def unknown(settings: Mapping[str, Any]) -> set[str]:
    return set(settings) - {*NAMES, *_SECTIONS.values()}


def configured(own: Options, given: dict[str, Any], side: int) -> tuple[Options, Options]:
    """The checkpoint's `own` under the operator's: the defaults, and the most to be had."""
    given = dict(given)
    if "nframes" in given:
        given.setdefault("max_frames", given["nframes"])
    if "resized_height" in given:
        rows, columns = (max(round(given[name] / side), 1) for name in _RESIZED)
        given.setdefault("max_pixels", rows * columns * side**2)
    defaults = _floors_lowered(_over(own, given))
    return defaults, defaults._replace(**{n: UNBOUNDED for n in _CEILINGS if n not in given})


def layered(defaults: Options, most: Options, layers: list[dict[str, Any]]) -> Options:
    """The server's `defaults` under a request's `layers`. The last wins, within `most`."""
    options = functools.reduce(_over, layers, defaults)
    for name in _CEILINGS:
        if (getattr(options, name) or 0) > (limit := getattr(most, name)):
            _warn_once(f"a request's {name} is held to the server's; --mm-process-config sets that")
            options = options._replace(**{name: limit})
    return _floors_lowered(options)


def _over(base: Options, given: dict[str, Any]) -> Options:
    """A floor lifts any limit that was set before it."""
    options = (base._replace(nframes=None) if "fps" in given else base)._replace(**given)
    for floor, ceiling in _FLOORS:
        if given.get(floor, 0) > (getattr(options, ceiling) or UNBOUNDED):
            options = options._replace(**{ceiling: given[floor]})
    return options


def _floors_lowered(options: Options) -> Options:
    for floor, ceiling in _FLOORS:
        if (most := getattr(options, ceiling)) and (getattr(options, floor) or 0) > most:
            options = options._replace(**{floor: most})
    return options


def parsed(layer: Any, modality: str, side: int) -> dict[str, Any]:
    """Checked, and by the names of `Options`. `side` is the pixels along one token."""
    settings = _mapping("processor options", layer)
    settings |= _mapping(_SECTIONS[modality], settings.get(_SECTIONS[modality]))
    size = _mapping("size", settings.get("size"))
    settings |= {name: size[name] for name in _SIZE if name in size}
    if unknown(settings):
        _warn_once(f"processor options other than {', '.join(sorted(NAMES))} are ignored")
    given = {n: _number(n, settings[n]) for n in _NUMBERS if settings.get(n) is not None}
    for name, usual in _OTHER_SPELLINGS.items():
        if name in given:
            given.setdefault(usual, given.pop(name))
    for name, usual in _IN_TOKENS.items() if modality == "video" else ():
        if name in given:
            given[usual] = min(given.pop(name) * side**2, given.get(usual, UNBOUNDED))
    _require_consistent(given)
    if modality == "video":
        return given
    given |= {edge: given[name] for name, edge in zip(_PIXELS, _SIZE, strict=True) if name in given}
    return {name: given[name] for name in _SIZE if name in given}


def _number(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < UNBOUNDED:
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
