"""The front process's cache of decoded media, by a key that names all that decides the result."""

import asyncio
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from PIL import Image, ImageOps
from sglang.srt.multimodal.cache import MultimodalPreprocessCache, snapshot_media

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt import compat, status
from sglang_mm_resident._srt.media.transport import SharedPixels
from sglang_mm_resident._vision import files
from sglang_mm_resident._vision.options import Options
from sglang_mm_resident._vision.recipe import Recipe

_DECODED = status.Counter("media.decoded", "Image and video files decoded")

Result = TypeVar("Result")


@dataclass(frozen=True)
class Media:
    key: bytes
    recipe: Recipe
    pixels: torch.Tensor  # (frames, height, width, 3) uint8
    tokens: int
    timing: files.Timing | None

    @property
    def shape(self) -> tuple[int, int, int]:
        """In tokens: steps of time, rows and columns."""
        frames, height, width, _ = self.pixels.shape
        side = self.recipe.side
        return -(-frames // self.recipe.spec.temporal), height // side, width // side


@dataclass(frozen=True)
class Unseen:
    """A file that the cache lacks. Only its header has been read."""

    name: str
    key: bytes
    recipe: Recipe
    header: files.Header

    @property
    def tokens(self) -> int:
        return self.header.tokens


class Library:
    def __init__(self, budget: int, threads: Executor) -> None:
        self._cache = MultimodalPreprocessCache(budget)
        self._threads = threads
        self.shared = SharedPixels()
        _DECODED.add(0)

    def in_thread(self, work: Callable[..., Result], *args: Any) -> "asyncio.Future[Result]":
        return asyncio.wrap_future(self._threads.submit(work, *args))

    def identify(
        self, name: str, source: Any, recipe: Recipe, options: Options, claimed: str | None
    ) -> Media | Unseen:
        """Blocks. A URL or path is read every time, since what it holds may have changed."""
        with files.reading(name):
            if recipe.modality == "video":
                source = compat.video_bytes(source)
            elif isinstance(source, Image.Image):
                source = ImageOps.exif_transpose(source)  # its digest leaves out the orientation
            snapshot = snapshot_media(source)
            if claimed and claimed != snapshot.content_digest:
                raise Refusal("media", f"its hash is {snapshot.content_digest}, not {claimed}.")
            identity = (snapshot.content_digest, recipe.modality, tuple(recipe.spec), options)
            key = hashlib.sha256(repr(identity).encode()).digest()
            if (known := self._cache.get(key)) is not None:
                return known
            opener = files.open_video if recipe.modality == "video" else files.open_image
            return Unseen(name, key, recipe, opener(snapshot.data, recipe, options))

    async def load(self, found: Media | Unseen) -> Media:
        """Requests that bring the same file at once share one decoding."""
        if isinstance(found, Media):
            return found

        async def decode() -> Media:
            media = await self.in_thread(self._decode, found)
            _DECODED.add()
            return media

        lookup = await self._cache.get_or_compute(
            found.key, decode, size_bytes=lambda media: media.pixels.nbytes
        )
        return lookup.value

    def clear(self) -> None:
        self._cache.clear()

    def _decode(self, unseen: Unseen) -> Media:
        with files.reading(unseen.name):
            frames = unseen.header.decode(threading.Event())
        pixels = self.shared.share(frames)
        return Media(unseen.key, unseen.recipe, pixels, unseen.tokens, unseen.header.timing)
