"""Image and video files: what the header promises, then the pixels. All of it runs in threads."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from PIL import Image

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision import clips, images
from sglang_mm_resident._vision.decoding import require_pixels
from sglang_mm_resident._vision.options import Options
from sglang_mm_resident._vision.recipe import Recipe

# Of the even timeline that stands for an uneven clip: 36 minutes at 60 a second.
_MAX_TICKS = 1 << 17
# Containers round times to a millisecond.
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Timing:
    """When a clip's frames were taken: at these of `total` ticks, `fps` a second."""

    indices: tuple[int, ...]
    total: int
    fps: float


@dataclass(frozen=True)
class Header:
    tokens: int
    timing: Timing | None
    peak_bytes: int  # the most that `decode` holds at once, its result included
    # (frames, height, width, 3) uint8. It gives up, with an error, soon after the event is set.
    decode: Callable[[threading.Event], np.ndarray]


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Decoders raise errors of every type for a bad file."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(refusal.kind, f"{name}: {refusal}") from None
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise Refusal("media", f"Could not load {name}: {str(error)[:300]}") from None


def open_image(data: bytes | Image.Image, recipe: Recipe, options: Options) -> Header:
    picture = images.open_image(data)
    require_pixels(size := recipe.size(picture.size, 1, options))
    resize = functools.partial(recipe.resize, size=size)
    area = math.prod(size)
    peak = picture.peak_bytes + 3 * area
    return Header(area // recipe.side**2, None, peak, lambda stop: picture.decode(resize))


def open_video(data: bytes, recipe: Recipe, options: Options) -> Header:
    assert recipe.clips is not None
    clip = clips.open_clip(data)
    shown = timeline(clip.times, clip.duration)
    # The nearest fraction undoes the division's error, which could cost a step.
    fps = float(Fraction(len(shown) / clip.duration).limit_denominator(10**9))
    ticks = recipe.clips.sample(recipe.processor, len(shown), fps, options)
    timing = Timing(tuple(ticks), len(shown), fps)
    indices = shown[ticks + ticks[-1:] * (-len(ticks) % recipe.spec.temporal)].tolist()
    require_pixels(size := recipe.size(clip.size, len(indices), options))
    resize = functools.partial(recipe.resize, size=size)
    pixels = len(indices) * math.prod(size)
    tokens = pixels // recipe.spec.temporal // recipe.side**2
    peak = clip.peak_bytes + 3 * pixels
    return Header(tokens, timing, peak, lambda stop: clip.decode(indices, resize, stop))


def timeline(starts: np.ndarray, duration: float) -> np.ndarray:
    """The frame that a player shows at each of some evenly spaced ticks.

    The authors' samplers assume an even rate, where the ticks are the frames. An uneven clip gets
    ticks as fine as its briefest frame, as if it had been exported at that rate.
    """
    frames = np.arange(len(starts))
    mean = duration / len(frames)
    if np.abs(starts - frames * mean).max() < mean / 2:
        return frames
    briefest = max(np.diff(starts, append=duration).min(), _ROUNDING)
    count = max(len(frames), min(math.ceil((duration - _ROUNDING) / briefest), _MAX_TICKS))
    return np.searchsorted(starts, np.arange(count) * (duration / count) + _ROUNDING) - 1
