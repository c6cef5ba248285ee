"""The front process's cache of decoded media, by a key that names all that decides the result."""

import asyncio
import contextlib
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision import budget, files
from sglang_mm_resident._vision.options import Options
from sglang_mm_resident._vision.recipe import Recipe
from sglang_mm_resident._vision.tasks import in_thread

_NEVER = threading.Event()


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

    @classmethod
    def of(cls, name: str, key: bytes, data: Any, recipe: Recipe, options: Options) -> "Unseen":
        opener = files.open_video if recipe.modality == "video" else files.open_image
        header = opener(data, recipe, options)
        budget.require_room(header.peak_bytes)
        return cls(name, key, recipe, header)

    @property
    def tokens(self) -> int:
        return self.header.tokens


def key_of(digest: str, recipe: Recipe, options: Options, tenant: Any) -> bytes:
    """It also names the embedding and the prefix cache's tokens, so tenants share none of these."""
    identity = digest, recipe.modality, tuple(recipe.spec), options, tenant
    return hashlib.sha256(repr(identity).encode()).digest()


class Cache(Protocol):
    """Bounded, and safe across threads."""

    def get(self, key: bytes) -> Media | None: ...
    def put(self, key: bytes, value: Media, size_bytes: int) -> Any: ...
    def clear(self) -> None: ...


@dataclass
class _Decoding:
    name: str
    task: "asyncio.Task[Media | Refusal]" = field(init=False)
    stop: threading.Event = field(default_factory=threading.Event)
    started: bool = False
    waiters: int = 0


class Library:
    def __init__(
        self,
        new_cache: Callable[[], Cache],
        threads: Executor,
        share: Callable[[np.ndarray], torch.Tensor],
        count_decoded: Callable[[], None],
    ) -> None:
        self._new_cache, self._cache = new_cache, new_cache()
        self._threads, self._share, self._count_decoded = threads, share, count_decoded
        self._budget = budget.Budget()
        self._decodings: dict[bytes, _Decoding] = {}
        # By a key's first byte. They keep two threads from decoding one small image.
        self._small_turns = [threading.Lock() for _ in range(256)]
        self._counting = threading.Lock()

    def get(self, key: bytes) -> Media | None:
        return self._cache.get(key)

    def put(self, media: Media) -> None:
        self._cache.put(media.key, media, media.pixels.nbytes)

    def clear(self) -> None:
        old, self._cache = self._cache, self._new_cache()
        self._threads.submit(old.clear)  # freeing this much would hold the event loop

    def load_small(self, unseen: Unseen) -> Media:
        """In the caller's thread, and outside the budget."""
        if isinstance(result := self._decode(unseen, _NEVER), Refusal):
            raise Refusal(result.kind, str(result))
        return result

    async def load(self, unseen: Unseen) -> Media:
        """Requests that bring a file at once share one decoding, which stops when all have left."""
        if (decoding := self._decodings.get(unseen.key)) is None:
            decoding = self._decodings[unseen.key] = _Decoding(unseen.name)
            decoding.task = asyncio.create_task(self._take_turn(unseen, decoding))
        decoding.waiters += 1
        try:
            result = await asyncio.shield(decoding.task)
        finally:
            decoding.waiters -= 1
            if not decoding.waiters:
                del self._decodings[unseen.key]
                decoding.stop.set()
                # A thread cannot be cancelled, so it keeps its share of the budget until it ends.
                if not decoding.started:
                    decoding.task.cancel()
                del decoding.task  # a cancelled task holds its frame, which holds `decoding`
        if isinstance(result, Refusal):
            raise Refusal(result.kind, str(result).replace(decoding.name, unseen.name, 1))
        return result

    async def _take_turn(self, unseen: Unseen, decoding: _Decoding) -> Media | Refusal:
        if known := self.get(unseen.key):  # another request decoded it since we looked
            return known
        async with self._budget.holding(
            unseen.header.peak_bytes, unseen.recipe.modality == "video"
        ):
            decoding.started = True
            return await in_thread(self._threads, self._decode, unseen, decoding.stop)

    def _decode(self, unseen: Unseen, stop: threading.Event) -> Media | Refusal:
        """A refusal is returned anew: its traceback would keep the full-size picture alive."""
        cache, small = self._cache, unseen.header.peak_bytes <= budget.SMALL_JOB
        small = small and unseen.recipe.modality == "image"
        with self._small_turns[unseen.key[0]] if small else contextlib.nullcontext():
            if known := cache.get(unseen.key):
                return known
            try:
                with files.reading(unseen.name):
                    if stop.is_set():
                        raise InterruptedError("its request ended")
                    frames = unseen.header.decode(stop)
            except Refusal as refusal:
                return Refusal(refusal.kind, str(refusal))
            pixels = self._share(frames)
            media = Media(unseen.key, unseen.recipe, pixels, unseen.tokens, unseen.header.timing)
            cache.put(unseen.key, media, frames.nbytes)
        with self._counting:
            self._count_decoded()
        return media
