"""Files as phones and editors save them. Plain Pillow and PyAV say which pixels they show."""

import io
from collections.abc import Iterable
from dataclasses import dataclass

import av
import numpy as np
from PIL import ExifTags, ImageDraw, ImageOps
from PIL import Image as pil

from .prompts import Image, Video, data_url


def scene(width: int, height: int, seed: int) -> pil.Image:
    """Soft colours with grain, which compress about as a photograph does."""
    draw = np.random.default_rng(seed)
    colours = pil.fromarray(draw.integers(0, 240, (9, 16, 3), np.uint8))
    soft = np.asarray(colours.resize((width, height), pil.Resampling.BILINEAR))
    return pil.fromarray(soft + draw.integers(0, 16, (height, width, 1), np.uint8))


def mp4(frames: Iterable[np.ndarray], fps: int, degrees: int) -> bytes:
    """H.264 with B-frames, which a player turns anticlockwise by `degrees`."""
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("h264", fps, {"preset": "superfast"})
        stream.set_display_rotation(degrees)
        stream.codec_context.thread_count = 1
        for number, pixels in enumerate(frames):
            if number == 0:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


class PhonePhoto(Image):
    """A JPEG that is stored on its side."""

    def data(self) -> bytes:
        exif = pil.Exif()
        exif[ExifTags.Base.Orientation] = 6
        scene(self.height, self.width, self.seed).save(file := io.BytesIO(), "JPEG", exif=exif)
        return file.getvalue()

    def pixels(self) -> pil.Image:
        return ImageOps.exif_transpose(pil.open(io.BytesIO(self.data())))

    def url(self) -> str:
        return data_url("image/jpeg", self.data())


class Logo(Image):
    """A PNG of black text on a transparent ground."""

    def _ink(self) -> pil.Image:
        ink = pil.new("L", (self.width, self.height))
        ImageDraw.Draw(ink).text((4, 4), f"No. {self.seed}", 255, font_size=self.width / 5)
        return ink

    def pixels(self) -> pil.Image:
        return ImageOps.invert(self._ink()).convert("RGB")

    def url(self) -> str:
        logo = pil.new("RGBA", (self.width, self.height))
        logo.putalpha(self._ink())
        logo.save(file := io.BytesIO(), "PNG")
        return data_url("image/png", file.getvalue())


@dataclass(frozen=True)
class PhoneClip(Video):
    """An MP4 that is stored on its side. Its width and height must be even."""

    seed: int = 0

    def data(self) -> bytes:
        still = np.asarray(scene(self.height, self.width, self.seed))
        return mp4((np.roll(still, 8 * step, 1) for step in range(self.frames)), self.fps, 90)

    def pixels(self) -> list[pil.Image]:
        with av.open(io.BytesIO(self.data()), "r") as container:
            frames = container.decode(video=0)
            return [frame.to_image().rotate(frame.rotation, expand=True) for frame in frames]

    def url(self) -> str:
        return data_url("video/mp4", self.data())
