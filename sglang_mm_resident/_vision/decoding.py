"""What the image and clip decoders share: the pixel limit, and how they fail."""

import contextlib
import traceback
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from sglang_mm_resident._errors import Refusal

Size = tuple[int, int]  # height, width
# From (frames, height, width, 3) uint8, or with a channel of padding, to the final size.
Resize = Callable[[np.ndarray], np.ndarray]

# Of an image or a frame. Pillow itself opens nothing larger.
MAX_PIXELS = 178_956_970


def require_pixels(size: Size) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise Refusal("limit", f"{size[1]} x {size[0]} is more than {MAX_PIXELS:,} pixels.")


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Decoders raise errors of every type for a bad file."""
    try:
        yield
    except Exception as error:
        # An error outlives its request, and its stack would keep the pixels.
        cause: BaseException | None = error
        while cause is not None:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        if isinstance(error, Refusal | MemoryError):
            raise
        if isinstance(error, Image.DecompressionBombError):
            raise Refusal("limit", f"it has more than {MAX_PIXELS:,} pixels.") from None
        raise Refusal("media", f"it could not be decoded: {str(error)[:300]}") from None


def on_white(rgb: Image.Image, alpha: Image.Image) -> Image.Image:
    """As Qwen's own loader shows transparency."""
    page = Image.new("RGB", rgb.size, "white")
    page.paste(rgb, mask=alpha)
    return page
