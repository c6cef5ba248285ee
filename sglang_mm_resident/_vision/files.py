"""Image and video files: what the header promises, then the pixels. All of it runs in threads."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._families.family import spread
from sglang_mm_resident._vision import clips, images
from sglang_mm_resident._vision.decoding import Resize, require_pixels
from sglang_mm_resident._vision.options import Options
from sglang_mm_resident._vision.recipe import Recipe

# Of the even timeline that stands for an uneven clip: 36 minutes at 60 a second.
_MAX_TICKS = 1 << 17
# Containers round times to a millisecond.
_ROUNDING = 1e-3
# Of a list of frames, as Qwen's loader and SGLang assume.
_FRAMES_A_SECOND = 2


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


def open_video(clip: clips.Clip, recipe: Recipe, options: Options) -> Header:
    assert recipe.clips is not None
    shown = timeline(clip.times, clip.duration)
    # The nearest fraction undoes the division's error, which could cost a step.
    fps = float(Fraction(len(shown) / clip.duration).limit_denominator(10**9))
    ticks = recipe.clips.sample(recipe.processor, len(shown), fps, options)
    return _header(clip, shown, Timing(tuple(ticks), len(shown), fps), recipe, options)


def open_frames(frames: list[Any], recipe: Recipe, options: Options) -> Header:
    """A clip that its client has sampled, `fps` times a second, and sized."""
    ticks = spread(options.nframes or options.max_frames or len(frames), len(frames))
    timing = Timing(tuple(ticks), len(frames), options.fps or _FRAMES_A_SECOND)
    if options.min_pixels == recipe.defaults.min_pixels:
        options = options._replace(min_pixels=None)
    return _header(_Stills(frames), np.arange(len(frames)), timing, recipe, options)


def _header(
    clip: "clips.Clip | _Stills",
    shown: np.ndarray,
    timing: Timing,
    recipe: Recipe,
    options: Options,
) -> Header:
    ticks = list(timing.indices)
    indices = shown[ticks + ticks[-1:] * (-len(ticks) % recipe.spec.temporal)].tolist()
    require_pixels(size := recipe.size(clip.size, len(indices), options))
    resize = functools.partial(recipe.resize, size=size)
    pixels = len(indices) * math.prod(size)
    tokens = pixels // recipe.spec.temporal // recipe.side**2
    peak = clip.peak_bytes + 3 * pixels
    return Header(tokens, timing, peak, lambda stop: clip.decode(indices, resize, stop))


class _Stills:
    def __init__(self, frames: list[Any]) -> None:
        self._pictures = []
        for number, frame in enumerate(frames):
            with reading(f"frame {number}"):
                self._pictures.append(images.open_image(frame))
        self.size = self._pictures[0].size
        self.peak_bytes = 2 * max(picture.peak_bytes for picture in self._pictures)

    def decode(self, indices: list[int], resize: Resize, stop: threading.Event) -> np.ndarray:
        def fitted(padded: np.ndarray) -> np.ndarray:
            if padded.shape[1:3] != self.size:
                frame = Image.fromarray(padded[0, ..., :3])
                padded = np.array(ImageOps.pad(frame, self.size[::-1]))[None]
            return resize(padded)

        result: Any = None
        for place, index in enumerate(indices):
            if stop.is_set():
                raise InterruptedError("its request ended")
            with reading(f"frame {index}"):
                (frame,) = self._pictures[index].decode(fitted)
            if result is None:
                result = np.empty((len(indices), *frame.shape), np.uint8)
            result[place] = frame
        return result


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
