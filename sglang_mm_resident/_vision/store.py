"""The embeddings of images and of clips' frames, on the device, within a budget of bytes."""

from collections import OrderedDict
from collections.abc import Hashable

import torch

_EVICTIONS_REMEMBERED = 4096


class EmbeddingStore:
    """Drops the least recently used first. Frames get at most half, so no clip empties it.

    It depends on the order of calls alone. Tensor-parallel ranks must all miss alike, since the
    tower that follows a miss is a collective.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.bytes = self._frame_bytes = 0
        self._entries: OrderedDict[Hashable, torch.Tensor] = OrderedDict()
        self._frames: OrderedDict[Hashable, None] = OrderedDict()
        self.evicted: OrderedDict[Hashable, None] = OrderedDict()  # the latest

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable) -> torch.Tensor | None:
        if key in self._entries:
            self._entries.move_to_end(key)
            if key in self._frames:
                self._frames.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, embedding: torch.Tensor, *, frame: bool) -> int:
        """Keep `embedding`, which owns its memory, if it fits. Returns how many it evicted."""
        size, share = embedding.nbytes, self.budget // 2 if frame else self.budget
        if size > share or key in self._entries:
            return 0
        before = len(self._entries)
        while frame and self._frame_bytes + size > share:
            self._drop(next(iter(self._frames)))
        while self.bytes + size > self.budget:
            self._drop(next(iter(self._entries)))
        evicted = before - len(self._entries)
        self._entries[key] = embedding
        self.evicted.pop(key, None)
        self.bytes += size
        if frame:
            self._frames[key] = None
            self._frame_bytes += size
        return evicted

    def clear(self) -> None:
        self._entries.clear()
        self._frames.clear()
        self.evicted.clear()
        self.bytes = self._frame_bytes = 0

    def _drop(self, key: Hashable) -> None:
        size = self._entries.pop(key).nbytes
        self.bytes -= size
        self.evicted[key] = None
        if len(self.evicted) > _EVICTIONS_REMEMBERED:
            self.evicted.popitem(last=False)
        if key in self._frames:
            del self._frames[key]
            self._frame_bytes -= size
