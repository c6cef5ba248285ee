"""An image file as a viewer shows it: what the header promises, then the pixels."""

import contextlib
import io
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pi_heif
from PIL import ExifTags, Image, JpegImagePlugin

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision import images_colour
from sglang_mm_resident._vision.decoding import Resize, Size, refusing, require_pixels

pi_heif.register_heif_opener()
Image.init()

# The only formats that are opened, since Pillow hands some others to outside programs.
# With each, the bytes that a pixel takes at the peak of decoding.
_FORMATS = {
    "JPEG": 14,
    "PNG": 10,
    "WEBP": 22,
    "AVIF": 20,
    "HEIF": 20,
    "GIF": 10,
    "TIFF": 18,
    "BMP": 10,
    "JPEG2000": 36,
    "PPM": 16,
}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Colours are converted this many pixels at a time, which stay in the processor's cache.
_BAND = 1 << 17
_PAGES_COUNTED = 1000


@dataclass(frozen=True)
class Picture:
    size: Size  # as shown
    peak_bytes: int
    _source: bytes | Image.Image = field(repr=False)
    _orientation: int

    def decode(self, resize: Resize) -> np.ndarray:
        """(1, height, width, 3) uint8, at the size that `resize` gives."""
        with refusing():
            return self._resized(resize)

    def _resized(self, resize: Resize) -> np.ndarray:
        padded, profile = self._pixels()
        padded = resize(padded)
        pixels = np.stack([padded[..., channel] for channel in range(3)], axis=-1)
        return np.array(profile.apply(Image.fromarray(pixels[0])))[None] if profile else pixels

    def _pixels(self) -> tuple[np.ndarray, images_colour.Profile]:
        """With a fourth channel of padding, as Pillow keeps RGB and as torch resizes fastest."""
        image = _open(self._source)
        to_rgb, profile = images_colour.converter(image)
        if self._orientation in _TURNS:
            image = image.transpose(_TURNS[self._orientation])
        image.load()
        width, height = image.size
        if (height, width) != self.size:
            raise Refusal("media", f"its header does not give its size, {width} x {height}.")
        pixels = np.empty((1, height, width, 4), np.uint8)
        # `np.asarray` would hold the GIL as it copies, and a burst of pages would queue for it.
        canvas = Image.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1).im
        rows = max(_BAND // width, 1) if to_rgb else height
        for top in range(0, height, rows):
            box = 0, top, width, min(top + rows, height)
            canvas.paste((to_rgb(image.crop(box)) if to_rgb else image).im, box)
        return pixels, profile


def open_image(data: bytes | Image.Image) -> Picture:
    """Reads only the header."""
    with refusing():
        return _read_header(data)


def _read_header(data: bytes | Image.Image) -> Picture:
    image = _open(data)
    if image.format == "PNG" and isinstance(data, bytes) and (exif := _png_exif(data)):
        image.info["exif"] = exif
    orientation = _orientation(image)
    size = (image.width, image.height) if orientation >= 5 else (image.height, image.width)
    require_pixels(size)
    if not all(size):
        raise Refusal("media", "it has no pixels.")
    pixel_bytes = _FORMATS.get(image.format or "", _FORMATS["PNG"])
    if isinstance(data, bytes):
        _require_one_picture(image)
    return Picture(size, size[0] * size[1] * pixel_bytes, data, orientation)


class _Jpeg(JpegImagePlugin.JpegImageFile):
    """Only the main picture: phones append previews, depth and gain maps."""

    def _read_dpi_from_exif(self) -> None:
        """A malformed resolution would fail the whole file."""


def _open(data: bytes | Image.Image) -> Image.Image:
    if isinstance(data, Image.Image):
        return data
    if data.startswith(b"\xff\xd8\xff"):
        return _Jpeg(io.BytesIO(data))
    try:
        return Image.open(io.BytesIO(data), formats=list(_FORMATS))
    except Image.UnidentifiedImageError:
        message = f"it is not an image in a known format. Send one of {', '.join(_FORMATS)}."
        raise Refusal("media", message) from None


def _png_exif(data: bytes) -> bytes | None:
    """It may follow the pixels, and Pillow would decode them all to find it."""
    start = 8
    while start + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, start)
        if name == b"eXIf":
            return data[start + 8 : start + 8 + length]
        start += length + 12
    return None


def _orientation(image: Image.Image) -> int:
    """EXIF's number. A viewer shows a picture unturned if it cannot read that."""
    if image.format != "TIFF":  # which Pillow turns by itself
        with contextlib.suppress(Exception):
            # Not `image.getexif()`, which decodes a PNG.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            if orientation in _TURNS:
                return int(orientation)
    return 1


def _require_one_picture(image: Any) -> None:
    if image.format == "TIFF" and (pages := _tiff_pages(image)) > 1:
        count = f"{pages:,}" if pages < _PAGES_COUNTED else f"{pages:,} or more"
        raise Refusal("media", f"it is a TIFF of {count} pages. Send each page as an image.")
    # A HEIF file names its main picture, which is all that a viewer shows.
    if image.format in ("GIF", "PNG", "WEBP", "AVIF") and image.is_animated:
        video = "send it as a video" if image.format in ("GIF", "PNG") else "convert it to MP4"
        message = f"it is an animation of {image.n_frames:,} frames. Send one frame, or {video}."
        raise Refusal("media", message)


def _tiff_pages(image: Any) -> int:
    preview_or_mask = 0b101
    pages = 1
    # Pillow raises at the end of the chain of pages, and wherever the chain is broken.
    with contextlib.suppress(Exception):
        for page in range(1, _PAGES_COUNTED):
            image.seek(page)
            pages += not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & preview_or_mask
    return pages
