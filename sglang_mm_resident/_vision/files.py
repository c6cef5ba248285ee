"""Image and video files: what the header promises, then the pixels. All of it runs in threads."""

import contextlib
import io
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from sglang.srt.utils.video_decoder import VideoDecoderWrapper

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt import compat
from sglang_mm_resident._vision.options import Options
from sglang_mm_resident._vision.recipe import Recipe, Size, resize

# Of an image or a frame. Pillow itself opens nothing larger.
MAX_PIXELS = 178_956_970
MAX_FRAMES = 8192
# A decoder takes this many frames at a time, so a clip is never in memory at its full size.
_BATCH = 8
_DECODERS = min(len(os.sched_getaffinity(0)), 8)


@dataclass(frozen=True)
class Timing:
    """Which frames of a clip were taken."""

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
    except Image.DecompressionBombError as error:
        raise Refusal("limit", f"{name} has more than {MAX_PIXELS:,} pixels: {error}") from None
    except Image.UnidentifiedImageError:
        raise Refusal("media", f"{name} is not an image in a known format.") from None
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise Refusal("media", f"Could not load {name}: {str(error)[:300]}") from None


def open_image(data: bytes | Image.Image, recipe: Recipe, options: Options) -> Header:
    image = Image.open(io.BytesIO(data)) if isinstance(data, bytes) else data
    _require_pixels((image.height, image.width))
    size = recipe.image_size((image.height, image.width), options)
    _require_pixels(size)

    def decode(stop: threading.Event) -> np.ndarray:
        stored = image.size
        ImageOps.exif_transpose(image, in_place=True)
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        pixels = np.frombuffer(bytearray(rgb.tobytes()), np.uint8)
        turned = size if image.size == stored else size[::-1]
        return resize(pixels.reshape(1, rgb.height, rgb.width, 3), turned)

    peak = 10 * image.height * image.width + 3 * size[0] * size[1]
    return Header(size[0] * size[1] // recipe.side**2, None, peak, decode)


def open_video(data: bytes, recipe: Recipe, options: Options) -> Header:
    with VideoDecoderWrapper(data) as decoder:
        total, fps = len(decoder), float(decoder.avg_fps)
        _require_pixels(stored := decoder.frame_shape)
    count = compat.qwen_video_rules().smart_nframes(options.given(), total, fps)
    if count > MAX_FRAMES:
        raise Refusal("limit", f"{count:,} frames were asked for; the limit is {MAX_FRAMES:,}.")
    indices = np.linspace(0, total - 1, count, dtype=np.int64).tolist()
    timing = Timing(tuple(indices), total, fps)
    size = recipe.frame_size(stored, count, options)
    _require_pixels(size)
    indices += indices[-1:] * (-count % recipe.spec.temporal)

    def decode(stop: threading.Event) -> np.ndarray:
        frames = np.empty((len(indices), *size, 3), np.uint8)

        def fill(share: Any) -> None:
            with VideoDecoderWrapper(data) as decoder:
                for first in share:
                    if stop.is_set():
                        raise InterruptedError("its request ended")
                    batch = decoder.get_frames_at(indices[first : first + _BATCH])
                    frames[first : first + _BATCH] = resize(batch, size)

        firsts = range(0, len(indices), _BATCH)
        shares = np.array_split(firsts, min(len(firsts), _DECODERS))
        with ThreadPoolExecutor(len(shares)) as threads:
            list(threads.map(fill, shares))
        return frames

    steps = len(indices) // recipe.spec.temporal
    peak = 3 * (len(indices) * size[0] * size[1] + _DECODERS * _BATCH * stored[0] * stored[1])
    return Header(steps * size[0] * size[1] // recipe.side**2, timing, peak, decode)


def _require_pixels(size: Size) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Refusal("limit", f"{size[1]} x {size[0]} is more than {MAX_PIXELS:,} pixels.")
