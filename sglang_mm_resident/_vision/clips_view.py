"""A decoded frame as a player shows it: in RGB, with square pixels, and upright."""

import struct
from dataclasses import dataclass

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageOps

from sglang_mm_resident._vision.decoding import Size, on_white


@dataclass(frozen=True)
class View:
    """The first frame sets it for the whole clip."""

    stored: Size
    aspect: float  # of one pixel
    turn: Image.Transpose | None
    transfer: int

    @classmethod
    def of(cls, frame: av.VideoFrame, aspect: float) -> "View":
        matrix = frame.side_data.get("DISPLAYMATRIX")
        turn = _turn(bytes(matrix)) if matrix else None
        return cls((frame.height, frame.width), aspect, turn, frame.color_trc)

    @property
    def size(self) -> Size:
        height, width = self._square(self.stored)
        return (width, height) if self.turn in _SIDEWAYS.values() else (height, width)

    def show(self, frame: av.VideoFrame, converter: VideoReformatter) -> np.ndarray:
        """(height, width, 3) uint8."""
        stored = frame.height, frame.width
        height, width = self._square(stored)
        clear = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        plain = not clear and stored == self.stored and self.turn is None
        layout = "rgb24" if plain else "rgba"
        rgb = converter.reformat(frame, width, height, layout, interpolation="BICUBIC", threads=1)
        if plain:
            return rgb.to_ndarray()
        mode, plane = "RGBA" if clear else "RGBX", rgb.planes[0]
        image = Image.frombuffer(mode, (width, height), plane, "raw", mode, plane.line_size, 1)
        if clear:
            image = on_white(image, image)
        if self.turn is not None:
            image = image.transpose(self.turn)
        if stored != self.stored:
            image = ImageOps.pad(image, self.size[::-1], color="black")
        pixels = np.frombuffer(bytearray(image.tobytes("raw", "RGB")), np.uint8)
        return pixels.reshape(*self.size, 3)

    def _square(self, size: Size) -> Size:
        return size[0], max(round(size[1] * self.aspect), 1)


# By whether the result is mirrored from left to right, and from top to bottom.
_UPRIGHT = {
    (True, False): Image.Transpose.FLIP_LEFT_RIGHT,
    (False, True): Image.Transpose.FLIP_TOP_BOTTOM,
    (True, True): Image.Transpose.ROTATE_180,
}
_SIDEWAYS = {
    (False, False): Image.Transpose.TRANSPOSE,
    (True, False): Image.Transpose.ROTATE_270,
    (False, True): Image.Transpose.ROTATE_90,
    (True, True): Image.Transpose.TRANSVERSE,
}


def _turn(matrix: bytes) -> Image.Transpose | None:
    """A display matrix takes (x, y) to (ax + cy, bx + dy). This is the nearest quarter turn."""
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    return _SIDEWAYS[c < 0, b < 0] if abs(b) > abs(a) else _UPRIGHT.get((a < 0, d < 0))
