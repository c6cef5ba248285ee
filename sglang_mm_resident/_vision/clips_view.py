"""A decoded frame as a player shows it: whole, in RGB, cropped, with square pixels, and upright."""

import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.filter import Graph
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image, ImageOps

from sglang_mm_resident._vision.containers import Crop
from sglang_mm_resident._vision.decoding import Size, on_white

# Later PyAV converts in several threads unless told. 16.1, which SGLang pins on ARM, never does.
_ONE_THREAD: dict[str, Any] = {"threads": 1} if hasattr(av.VideoFrame, "color_trc") else {}


@dataclass(frozen=True)
class View:
    """The first frame sets it for the whole clip."""

    stored: Size
    aspect: float  # of one pixel
    crop: Crop | None
    sideways: bool = False
    # Each is -1 if the frame is then mirrored along that axis.
    down: int = 1
    across: int = 1

    @classmethod
    def of(cls, frame: av.VideoFrame, aspect: float, crop: Crop | None) -> "View":
        if crop:
            left, top, right, bottom = crop
            left, right = int(left * aspect), round(right * aspect)
            crop = left, top, max(right, left + 1), bottom
        unturned = (frame.height, frame.width), aspect, crop
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls(*unturned)
        # It takes (x, y) to (ax + cy, bx + dy). We take the nearest quarter turn.
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        sideways = abs(b) > abs(a)
        down, across = (-1 if entry < 0 else 1 for entry in ((b, c) if sideways else (d, a)))
        return cls(*unturned, sideways, down, across)

    @property
    def uncropped(self) -> Size:
        return self._square(self.stored)

    @property
    def size(self) -> Size:
        height, width = self.uncropped
        if self.crop:
            height, width = self.crop[3] - self.crop[1], self.crop[2] - self.crop[0]
        return (width, height) if self.sideways else (height, width)

    def show(self, frame: av.VideoFrame, converter: VideoReformatter) -> np.ndarray:
        """(height, width, 3) uint8."""
        pixels = _rgb(frame, self._square((frame.height, frame.width)), converter)
        if (frame.height, frame.width) != self.stored:
            fitted = ImageOps.pad(Image.fromarray(pixels), self.uncropped[::-1])
            pixels = np.array(fitted)
        if self.crop:
            left, top, right, bottom = self.crop
            pixels = pixels[top:bottom, left:right].copy()
        if not self.sideways and self.down == self.across == 1:
            return pixels
        whole = pixels.view("V3")  # copying whole pixels is several times as fast as bytes
        whole = whole.swapaxes(0, 1) if self.sideways else whole
        return whole[:: self.down, :: self.across].copy().view(np.uint8)

    def _square(self, size: Size) -> Size:
        return size[0], max(round(size[1] * self.aspect), 1)


def _rgb(frame: av.VideoFrame, size: Size, converter: VideoReformatter) -> np.ndarray:
    # PyAV 16.1 heeds a frame's tags only if they are given, and differ from the result's.
    options: dict[str, Any] = {
        "src_colorspace": frame.colorspace,
        "dst_colorspace": Colorspace.FCC if frame.colorspace == 1 else Colorspace.ITU709,
        "src_color_range": frame.color_range,
        "interpolation": "BICUBIC",
    }
    if frame.interlaced_frame:
        frame = _deinterlaced(frame)
    clear = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    layout = "rgba" if clear else "rgb24"
    rgb = converter.reformat(frame, size[1], size[0], layout, **options, **_ONE_THREAD)
    pixels = rgb.to_ndarray()
    return np.array(on_white(*[Image.fromarray(pixels)] * 2)) if clear else pixels


def _deinterlaced(frame: av.VideoFrame) -> Any:
    """Its first field, filled in from the second wherever that leaves no comb."""
    graph = Graph()
    source = graph.add_buffer(None, frame.width, frame.height, frame.format, None, Fraction(1))
    graph.link_nodes(source, graph.add("yadif"), graph.add("buffersink")).configure()
    graph.push(frame)
    graph.push(None)
    return graph.pull()
