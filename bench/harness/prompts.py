"""Chat prompts with generated images, in the forms that SGLang's routes take."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image as pil

_PLACEHOLDERS = [f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")]


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


@dataclass(frozen=True)
class Image:
    """Seeded noise. Qwen2.5-VL makes one token of each 28 x 28 pixels."""

    width: int
    height: int
    seed: int = 0

    def pixels(self) -> pil.Image:
        shape = (self.height, self.width, 3)
        return pil.fromarray(np.random.default_rng(self.seed).integers(0, 256, shape, np.uint8))

    def url(self) -> str:
        png = io.BytesIO()
        self.pixels().save(png, "PNG")
        return data_url("image/png", png.getvalue())


@dataclass(frozen=True)
class Video:
    """Seeded noise in a GIF. At up to 2 frames a second, SGLang takes every frame."""

    width: int
    height: int
    frames: int = 4
    fps: int = 2

    def pixels(self) -> list[pil.Image]:
        stills = (Image(self.width, self.height, seed).pixels() for seed in range(self.frames))
        return [still.quantize(16).convert("RGB") for still in stills]

    def url(self) -> str:
        gif = io.BytesIO()
        first, *rest = self.pixels()
        first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 // self.fps)
        return data_url("video/gif", gif.getvalue())


class Prompt:
    """One user turn of text, images and videos, in order."""

    def __init__(self, *parts: str | Image | Video) -> None:
        self.parts = parts
        self.images = [part for part in parts if isinstance(part, Image)]
        self.videos = [part for part in parts if isinstance(part, Video)]

    def __repr__(self) -> str:
        return f"Prompt{self.parts}"

    def messages(self) -> list[dict[str, Any]]:
        """For the OpenAI route."""
        content: list[dict[str, Any]] = []
        for part in self.parts:
            if isinstance(part, str):
                content.append({"type": "text", "text": part})
            else:
                kind = "image_url" if isinstance(part, Image) else "video_url"
                content.append({"type": kind, kind: {"url": part.url()}})
        return [{"role": "user", "content": content}]

    def text(self) -> str:
        """Qwen's raw form, with no chat template."""
        return "".join(
            part if isinstance(part, str) else _PLACEHOLDERS[isinstance(part, Video)]
            for part in self.parts
        )

    def generate_body(self, new_tokens: int, **sampling: Any) -> dict[str, Any]:
        """A greedy request for /generate that returns its log-probs."""
        greedy = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        return {
            "text": self.text(),
            "image_data": [image.url() for image in self.images] or None,
            "video_data": [video.url() for video in self.videos] or None,
            "sampling_params": greedy | sampling,
            "return_logprob": True,
        }
