"""The front process's cache of decoded media, by a key that names all that decides the result."""

import asyncio
import contextlib
import hashlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision import budget, clips, files
from sglang_mm_resident._vision.options import Options
from sglang_mm_resident._vision.recipe import Recipe
from sglang_mm_resident._vision.tasks import in_thread

_NEVER = threading.Event()
# What a scan keeps beside its four numbers for each frame.
_SCAN_BYTES = 1 << 12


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
        """From an image, a scanned clip, or a list of frames."""
        opener: Any = files.open_frames if isinstance(data, list) else files.open_video
        header = (files.open_image if recipe.modality == "image" else opener)(data, recipe, options)
        budget.require_room(header.peak_bytes)
        return cls(name, key, recipe, header)

    @property
    def tokens(self) -> int:
        return self.header.tokens


@dataclass(frozen=True)
class Unscanned:
    """A video file that the cache lacks. To read its header is to read all of it."""

    name: str
    key: bytes
    data: bytes = field(repr=False)
    recipe: Recipe
    options: Options
    scan_key: bytes  # the same under any options

    def opened(self, scanned: clips.Clip) -> Unseen:
        with files.reading(self.name):
            clip = scanned.with_data(self.data)
            return Unseen.of(self.name, self.key, clip, self.recipe, self.options)


def key_of(digest: str, recipe: Recipe, options: Options | None, tenant: Any) -> bytes:
    """It also names the embedding and the prefix cache's tokens, so tenants share none of these."""
    identity = digest, recipe.modality, tuple(recipe.spec), options, tenant
    return hashlib.sha256(repr(identity).encode()).digest()


class Cache(Protocol):
    """Bounded, and safe across threads."""

    def get(self, key: bytes) -> Any: ...
    def put(self, key: bytes, value: Media | clips.Clip, size_bytes: int) -> Any: ...
    def clear(self) -> None: ...


@dataclass
class _Job:
    name: str
    task: "asyncio.Task[Any]" = field(init=False)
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
        self._jobs: dict[bytes, _Job] = {}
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

    async def scan(self, file: Unscanned) -> Unseen:
        async def take_turn(job: _Job) -> clips.Clip | Refusal:
            return await in_thread(self._threads, self._scan, file)

        scanned = await self._once(file.scan_key, file.name, take_turn)
        return await in_thread(self._threads, file.opened, scanned)

    async def load(self, unseen: Unseen) -> Media:
        async def take_turn(job: _Job) -> Media | Refusal:
            if known := self.get(unseen.key):  # another request decoded it since we looked
                return known
            clip = unseen.recipe.modality == "video"
            async with self._budget.holding(unseen.header.peak_bytes, clip):
                job.started = True
                return await in_thread(self._threads, self._decode, unseen, job.stop)

        return await self._once(unseen.key, unseen.name, take_turn)

    async def _once(
        self, key: bytes, name: str, work: Callable[[_Job], Coroutine[Any, Any, Any]]
    ) -> Any:
        """Requests that bring a file at once share the work, which stops when all have left."""
        if (job := self._jobs.get(key)) is None:
            job = self._jobs[key] = _Job(name)
            job.task = asyncio.create_task(work(job))
        job.waiters += 1
        try:
            result = await asyncio.shield(job.task)
        finally:
            job.waiters -= 1
            if not job.waiters:
                del self._jobs[key]
                job.stop.set()
                # A thread cannot be cancelled, so it keeps its share of the budget until it ends.
                if not job.started:
                    job.task.cancel()
                del job.task  # a cancelled task holds its frame, which holds `job`
        if isinstance(result, Refusal):
            raise Refusal(result.kind, str(result).replace(job.name, name, 1))
        return result

    def _scan(self, file: Unscanned) -> clips.Clip | Refusal:
        if (scanned := self._cache.get(file.scan_key)) is None:
            try:
                with files.reading(file.name):
                    scanned = clips.open_clip(file.data).with_data(b"")
            except Refusal as refusal:
                return Refusal(refusal.kind, str(refusal))
            self._cache.put(file.scan_key, scanned, _SCAN_BYTES + 4 * scanned.times.nbytes)
        return scanned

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
