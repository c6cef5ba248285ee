"""From a request's sources to its pixels, within limits that protect its neighbours."""

import dataclasses
import functools
import os
import traceback
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from sglang.srt.multimodal.cache import MultimodalPreprocessCache, parse_content_hash

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.media import downloads, transport
from sglang_mm_resident._srt.media.sources import Source
from sglang_mm_resident._vision import budget, files, tasks
from sglang_mm_resident._vision.library import Library, Media, Unscanned, Unseen, key_of
from sglang_mm_resident._vision.recipe import Recipe

# As SGLang 1.0.1 has it. 0.5.23 has no such limit.
MAX_FILE_BYTES = 1280 << 20
# A request within these is read in milliseconds, so one trip to a thread does all of it.
_QUICK_ITEMS, _QUICK_BYTES, _QUICK_PROMPT = 16, 2 << 20, 1 << 15

_DECODED = status.Counter("media.decoded", "Image and video files decoded")
_BY_HASH = status.Counter("media.found_by_hash", "Images and clips served from a hash, unread")


class Prompt(Protocol):
    """Its methods are called in threads."""

    length: int  # in characters or tokens

    def read(self) -> None: ...
    def lay_out(self, media: list[Media]) -> Any: ...


class Intake:
    def __init__(
        self,
        recipes: Mapping[str, Recipe],
        *,
        max_tokens: int,
        cache_bytes: int,
        threads: int,
        trusts_hashes: bool,
    ) -> None:
        self.recipes, self._max_tokens, self._trusts_hashes = recipes, max_tokens, trusts_hashes
        self._threads = ThreadPoolExecutor(threads, "mm_resident-decode")
        # One request gets half the threads at most, and more than the cores would gain nothing.
        self._width = max(min(threads // 2, len(os.sched_getaffinity(0))), 1)
        self._quick_threads = ThreadPoolExecutor(budget.IMAGES_AT_ONCE, "mm_resident-quick")
        self._downloads, self._shared = downloads.Downloads(), transport.SharedPixels()
        new_cache = functools.partial(MultimodalPreprocessCache, cache_bytes)
        self.library = Library(new_cache, self._threads, self._shared.keep, _DECODED.add)
        status.zero("media")

    async def load(
        self,
        sources: list[Source],
        request: Any,
        prompt: Prompt,
        watch: Callable[[], Awaitable[None]],
    ) -> Any:
        """The prompt, laid out. Nothing is fetched or decoded for a bad one, nor after `watch`
        raises.
        """
        found: list[Any] = [None] * len(sources)

        async def decode(index: int) -> None:
            found[index] = await self.library.load(found[index])

        try:
            if not _is_quick(sources, prompt):
                await self._identify_all(sources, request, prompt, watch, found)
            elif output := await tasks.in_thread(
                self._quick_threads, self._load_quickly, sources, request, prompt, found
            ):
                return output
            unseen = [index for index, media in enumerate(found) if isinstance(media, Unseen)]
            await tasks.each(decode, unseen, self._width, watch)
            return await tasks.in_thread(self._threads, self._lay_out, prompt, found.copy())
        except BaseException as error:
            # The error's frames would keep the files alive, in reference cycles.
            found[:] = [None] * len(found)
            traceback.clear_frames(error.__traceback__)
            raise

    def close(self) -> None:
        self._downloads.close()
        self._shared.close()
        self._threads.shutdown(wait=False)
        self._quick_threads.shutdown(wait=False)

    def _load_quickly(
        self, sources: list[Source], request: Any, prompt: Prompt, found: list[Any]
    ) -> Any:
        """None if the files turn out to hold large pictures. `found` then has their headers."""
        prompt.read()
        found[:] = media = [self._identify(source, request)[0] for source in sources]
        self._require_within_limits(sum(one.tokens for one in media), 0)
        unseen = [one for one in media if isinstance(one, Unseen)]
        if sum(one.header.peak_bytes for one in unseen) > budget.SMALL_JOB:
            return None
        small = self.library.load_small
        return self._lay_out(prompt, [small(m) if isinstance(m, Unseen) else m for m in media])

    async def _identify_all(
        self,
        sources: list[Source],
        request: Any,
        prompt: Prompt,
        watch: Callable[[], Awaitable[None]],
        found: list[Any],
    ) -> None:
        in_thread = functools.partial(tasks.in_thread, self._threads)
        reading = in_thread(prompt.read)
        tokens = size = 0

        async def identify(index: int) -> None:
            nonlocal tokens, size
            if reading.done():
                reading.result()
            source = sources[index]
            run: Any = self._downloads.run if source.is_remote else in_thread
            found[index], read = await run(self._identify, source, request)
            if isinstance(found[index], Unscanned):
                found[index] = await self.library.scan(found[index])
            if read is None:
                _BY_HASH.add()
            tokens, size = tokens + found[index].tokens, size + (read or 0)
            self._require_within_limits(tokens, size)

        remote = any(source.is_remote for source in sources)
        try:
            if remote:
                await reading
            width = downloads.PER_REQUEST if remote else self._width
            await tasks.each(identify, range(len(sources)), width, watch)
            await reading
        finally:
            reading.cancel()

    def _lay_out(self, prompt: Prompt, media: list[Media]) -> Any:
        distinct = list({one.key: one for one in media}.values())
        shared = {}
        for index in transport.wanting_files([one.pixels for one in distinct]):
            pixels = self._shared.share((one := distinct[index]).pixels.numpy())
            shared[one.key] = dataclasses.replace(one, pixels=pixels)
            self.library.put(shared[one.key])
        return prompt.lay_out([shared.get(one.key, one) for one in media])

    def _identify(self, source: Source, request: Any) -> tuple[Any, int | None]:
        """With the bytes read, if any. A URL or path is read each time: it may have changed."""
        recipe, given = self.recipes[source.modality], getattr(request, "mm_processor_kwargs", None)
        options = recipe.options(given, *source.options)
        tenant = getattr(request, "cache_salt", None), getattr(request, "extra_key", None)
        with files.reading(source.name):
            if source.claimed and self._trusts_hashes:
                key = key_of(parse_content_hash(source.claimed), recipe, options, tenant)
                if known := self.library.get(key):
                    return known, None
            if source.claimed and not source.data:
                trusted = "it is not in the cache, under this salt and these options"
                untrusted = "a hash alone needs SGLang 1.0.1's --trust-mm-content-hashes"
                cause = trusted if self._trusts_hashes else untrusted
                raise Refusal("unknown_hash", f"{cause}. Send the file.")
            data, digest, size = source.read(MAX_FILE_BYTES)
            if known := self.library.get(key := key_of(digest, recipe, options, tenant)):
                return known, size
            if source.modality == "video" and isinstance(data, bytes):
                scan_key = key_of(digest, recipe, None, tenant)
                return Unscanned(source.name, key, data, recipe, options, scan_key), size
            return Unseen.of(source.name, key, data, recipe, options), size

    def _require_within_limits(self, tokens: int, size: int) -> None:
        if tokens > self._max_tokens:
            raise Refusal(
                "limit",
                f"The request's media takes at least {tokens} tokens, more than the model's "
                f"context length ({self._max_tokens} tokens).",
            )
        if size > MAX_FILE_BYTES:
            raise Refusal("limit", f"The request's files exceed {MAX_FILE_BYTES >> 20:,} MiB.")


def _is_quick(sources: list[Source], prompt: Prompt) -> bool:
    short = len(sources) <= _QUICK_ITEMS and prompt.length <= _QUICK_PROMPT
    return short and sum(source.inline_bytes for source in sources) <= _QUICK_BYTES
