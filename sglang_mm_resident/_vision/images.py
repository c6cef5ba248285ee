"""An image file as a viewer shows it: what the header promises, then the pixels."""

import contextlib
import io
import math
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pi_heif
from PIL import ExifTags, Image, JpegImagePlugin

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision import containers, images_colour, images_tiff, mistakes
from sglang_mm_resident._vision.colours import Convert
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
# Two resolutions that differ by less were rounded, and by more are a mistake. A fax's lie between.
_UNEVEN = 1.02, 5


@dataclass(frozen=True)
class Picture:
    size: Size  # as shown
    peak_bytes: int
    _source: bytes | Image.Image = field(repr=False)
    _orientation: int
    _crop: containers.Crop | None
    _stored: Size  # once cropped and turned
    _colour_tags: images_colour.Tags

    def decode(self, resize: Resize) -> np.ndarray:
        """(1, height, width, 3) uint8, at the size that `resize` gives."""
        with refusing():
            return self._resized(resize)

    def _resized(self, resize: Resize) -> np.ndarray:
        padded, profile = self._pixels()
        padded = resize(padded)
        pixels = np.stack([padded[..., channel] for channel in range(3)], axis=-1)
        return np.array(profile(Image.fromarray(pixels[0])))[None] if profile else pixels

    def _pixels(self) -> tuple[np.ndarray, Convert | None]:
        """With a fourth channel of padding, as Pillow keeps RGB and as torch resizes fastest."""
        image = _open(self._source)
        to_rgb, profile = images_colour.converter(image, self._colour_tags)
        if self._crop:
            image = image.crop(self._crop)
        if self._orientation in _TURNS:
            image = image.transpose(_TURNS[self._orientation])
        image.load()
        width, height = image.size
        if (height, width) != self._stored:
            raise Refusal("media", f"its header does not give its size, {width} x {height}.")
        pixels = np.empty((1, height, width, 4), np.uint8)
        # `np.asarray` would hold the GIL as it copies, and a burst of pages would queue for it.
        canvas = Image.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1)
        rows = max(_BAND // width, 1) if to_rgb else height
        for top in range(0, height, rows):
            box = 0, top, width, min(top + rows, height)
            canvas.im.paste((to_rgb(image.crop(box)) if to_rgb else image).im, box)
        if self._stored != self.size:
            stretched = canvas.resize(self.size[::-1], Image.Resampling.BICUBIC)
            pixels = np.array(stretched)[None]
        return pixels, profile


def open_image(data: bytes | Image.Image) -> Picture:
    """Reads only the header."""
    with refusing():
        return _read_header(data)


def _read_header(data: bytes | Image.Image) -> Picture:
    inherited = None
    if isinstance(data, bytes) and data[:2] in (b"II", b"MM"):
        data, inherited = images_tiff.main_picture(data)
    image, parts = _open(data), {}
    if isinstance(data, bytes):
        _require_still(image)
        parts = _unread_parts(image, data)
    if parts.get(b"eXIf"):
        image.info["exif"] = parts[b"eXIf"]
    orientation = inherited if inherited in _TURNS else _orientation(image)
    crop = containers.aperture(parts.get(b"clap"), (image.height, image.width))
    left, top, right, bottom = crop or (0, 0, *image.size)
    stored, aspect = (bottom - top, right - left), _pixel_aspect(image, parts)
    size = round(stored[0] / min(aspect, 1)), round(stored[1] * max(aspect, 1))
    if orientation >= 5:
        stored, size = stored[::-1], size[::-1]
    require_pixels(whole := max(size, (image.height, image.width), key=math.prod))
    if not all(size):
        raise Refusal("media", "it has no pixels.")
    peak = math.prod(whole) * _FORMATS.get(image.format or "", _FORMATS["PNG"])
    return Picture(size, peak, data, orientation, crop, stored, images_colour.tags(image, parts))


def _unread_parts(image: Image.Image, data: bytes) -> dict[bytes, Any]:
    if image.format == "PNG":
        return containers.png_chunks(data, b"eXIf", b"cICP")
    return containers.avif_properties(data) if image.format == "AVIF" else {}


def _pixel_aspect(image: Any, parts: dict[bytes, Any]) -> float:
    """A pixel's width over its height. A fax has half as many lines as its page needs."""
    info = image.info
    # A viewer shows square pixels if it cannot read this.
    with contextlib.suppress(Exception):
        if b"pasp" in parts:
            width, height = struct.unpack(">2I", parts[b"pasp"])
        elif "pixel_aspect_ratio" in info:
            width, height = info["pixel_aspect_ratio"]
        else:
            names = "jfif_density", "dpi", "aspect", "resolution"
            height, width = next(info[name] for name in names if name in info)
        if image.format == "TIFF" and image.tag_v2.get(ExifTags.Base.Orientation, 1) >= 5:
            width, height = height, width
        if _UNEVEN[0] < max(aspect := float(width) / float(height), 1 / aspect) <= _UNEVEN[1]:
            return aspect
    return 1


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
        raise Refusal("media", mistakes.explain(data, "image") or message) from None


def _orientation(image: Image.Image) -> int:
    """EXIF's number. A viewer shows a picture unturned if it cannot read that."""
    if image.format != "TIFF":  # which Pillow turns by itself
        with contextlib.suppress(Exception):
            # Not `image.getexif()`, which decodes a PNG.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            if orientation in _TURNS:
                return int(orientation)
    return 1


def _require_still(image: Any) -> None:
    # A HEIF file names its main picture, which is all that a viewer shows.
    if image.format in ("GIF", "PNG", "WEBP", "AVIF") and image.is_animated:
        video = "send it as a video" if image.format in ("GIF", "PNG") else "convert it to MP4"
        message = f"it is an animation of {image.n_frames:,} frames. Send one frame, or {video}."
        raise Refusal("media", message)
