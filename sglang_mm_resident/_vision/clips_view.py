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
    transfer: int
    sideways: bool = False
    # Each is -1 if the frame is then mirrored along that axis.
    down: int = 1
    across: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame, aspect: float) -> "View":
        unturned = (frame.height, frame.width), aspect, frame.color_trc
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls(*unturned)
        # It takes (x, y) to (ax + cy, bx + dy). We take the nearest quarter turn.
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        sideways = abs(b) > abs(a)
        down, across = (-1 if entry < 0 else 1 for entry in ((b, c) if sideways else (d, a)))
        return cls(*unturned, sideways, down, across)

    @property
    def size(self) -> Size:
        height, width = self._square(self.stored)
        return (width, height) if self.sideways else (height, width)

    def show(self, frame: av.VideoFrame, converter: VideoReformatter) -> np.ndarray:
        """(height, width, 3) uint8."""
        height, width = self._square((frame.height, frame.width))
        clear = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        layout = "rgba" if clear else "rgb24"
        rgb = converter.reformat(frame, width, height, layout, interpolation="BICUBIC", threads=1)
        pixels = rgb.to_ndarray()
        if clear:
            image = Image.fromarray(pixels)
            pixels = np.array(on_white(image, image))
        if (frame.height, frame.width) != self.stored:
            fitted = ImageOps.pad(Image.fromarray(pixels), self._square(self.stored)[::-1])
            pixels = np.array(fitted)
        if not self.sideways and self.down == self.across == 1:
            return pixels
        whole = pixels.view("V3")  # copying whole pixels is several times as fast as bytes
        whole = whole.swapaxes(0, 1) if self.sideways else whole
        return whole[:: self.down, :: self.across].copy().view(np.uint8)

    def _square(self, size: Size) -> Size:
        return size[0], max(round(size[1] * self.aspect), 1)
