"""The memory that decoding may hold at once, over all the requests of one event loop."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import AsyncIterator

from sglang_mm_resident._errors import Refusal

# Clips and large images queue apart: they neither hold up a photograph nor starve behind many.
LARGE_JOB = 256 << 20
ORDINARY_BYTES = 1 << 30
LARGE_BYTES = 2 << 30
# A job between this and LARGE_BYTES has its lane to itself.
LARGEST_JOB = 8 << 30
# However small, a clip may take seconds. Charging it this much leaves threads for images.
_LEAST_CLIP = LARGE_BYTES // 16
# More at once would all end late, while the device waited for the first.
IMAGES_AT_ONCE = max(len(os.sched_getaffinity(0)) // 2, 4)
_LEAST_IMAGE = ORDINARY_BYTES // IMAGES_AT_ONCE
# Images that take this little, such as one of 720p, are decoded with no wait for a lane.
SMALL_JOB = 16 << 20


class Budget:
    def __init__(self) -> None:
        self._ordinary, self._large = _Lane(ORDINARY_BYTES), _Lane(LARGE_BYTES)

    @contextlib.asynccontextmanager
    async def holding(self, size: int, clip: bool) -> AsyncIterator[None]:
        lane = self._large if clip or size > LARGE_JOB else self._ordinary
        size = min(max(size, _LEAST_CLIP if clip else _LEAST_IMAGE), lane.size)
        await lane.take(size)
        try:
            yield
        finally:
            lane.give(size)


def require_room(size: int) -> None:
    if size > LARGEST_JOB:
        raise Refusal(
            "limit", f"decoding it takes {size >> 20:,} MiB; the limit is {LARGEST_JOB >> 20:,}."
        )


class _Lane:
    """First come, first served."""

    def __init__(self, size: int) -> None:
        self.size = self._free = size
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def take(self, size: int) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((size, turn))
        self.give(0)
        try:
            await turn
        except asyncio.CancelledError:
            self.give(0 if turn.cancelled() else size)
            raise

    def give(self, size: int) -> None:
        self._free += size
        while self._waiting:
            wanted, turn = self._waiting[0]
            if not turn.cancelled():
                if wanted > self._free:
                    return
                self._free -= wanted
                turn.set_result(None)
            self._waiting.popleft()
