"""Each request slot's MRoPE delta, resident on the device, and the positions that follow."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from sglang_mm_resident._state.staging import upload
from sglang_mm_resident.kernels import _positions

PADDING_SLOT = 0
# The runs of a step's tokens whose positions no delta can give, such as an image's grid: their
# starts, their widths, and their tables, each (3, width) int64 on the host.
PromptSpans = tuple[list[int], list[int], list[torch.Tensor]]


class DeltaPool:
    """Admission only takes a note on the host. The next read sends all notes in one copy, on the
    stream that reads them, so a write never races with a forward that is still running.
    """

    def __init__(self, num_slots: int, device: torch.device | str) -> None:
        self.deltas = torch.zeros(num_slots, dtype=torch.int64, device=device)
        self.uploaded = 0
        # Slots whose generated tokens follow a table, not a delta (GLM-Image).
        self.tabled_slots: set[int] = set()
        self._nonzero: dict[int, int] = {}
        self._owners: list[object] = [None] * num_slots
        self._pending: dict[int, int] = {}

    def admit(self, slot: int, delta: int, owner: object) -> None:
        """Give `slot` to `owner`. A later chunk, or text after text, sends nothing."""
        if delta == 0:
            if self._nonzero.pop(slot, 0):
                self._pending[slot] = 0
        elif owner != self._owners[slot] or delta != self._nonzero.get(slot):
            if slot <= PADDING_SLOT:
                raise ValueError(f"slot {slot} belongs to no request; padding rows keep delta 0")
            self._nonzero[slot] = self._pending[slot] = delta
            self._owners[slot] = owner

    def with_delta(self, slots: Sequence[int]) -> set[int]:
        return self._nonzero.keys() & slots

    def fork(self, leader: int, followers: Sequence[int]) -> None:
        for slot in followers:
            self.admit(slot, self._nonzero.get(leader, 0), self._owners[leader])

    def uniform(self, indices: torch.Tensor, slots: torch.Tensor, back: int = 0) -> torch.Tensor:
        """Positions of the tokens `back` before `indices`, the same number of them in every row."""
        if indices.numel() % max(slots.numel(), 1):
            raise ValueError(f"{indices.numel()} tokens do not split over {slots.numel()} rows")
        if self._pending:
            self._upload()
        return _positions.uniform(indices.flatten(), slots, self.deltas, back)

    def ragged(
        self,
        indices: torch.Tensor,
        slots: torch.Tensor,
        starts: torch.Tensor,
        lengths: torch.Tensor,
        spans: PromptSpans | None = None,
    ) -> torch.Tensor:
        """Positions of rows of any length. Within `spans`, they come from the spans' tables."""
        firsts, widths, tables = spans or ([], [], [])
        given = self._upload(tables) if tables or self._pending else None
        total = indices.numel()
        if given is not None and sum(widths) == total:
            return given
        computed = _positions.ragged(indices, slots, self.deltas, starts, lengths)
        if given is None:
            return computed
        pieces, done = [], 0
        for first, width, positions in zip(firsts, widths, given.split(widths, 1), strict=True):
            if first > done:
                pieces.append(computed.narrow(1, done, first - done))
            pieces.append(positions)
            done = first + width
        return torch.cat((*pieces, computed.narrow(1, done, total - done)), 1)

    def _upload(self, tables: Sequence[torch.Tensor] = ()) -> torch.Tensor | None:
        """Send the pending deltas and `tables` in one non-blocking copy; return them, joined."""
        pending, self._pending = self._pending, {}
        self.uploaded += len(pending)
        notes = np.array([[*pending], [*pending.values()]], np.int64)
        joined = [torch.cat([*tables], 1).numpy()] if tables else []
        _, (sent, *given) = upload([notes, *joined], self.deltas.device)
        if pending:
            self.deltas.index_copy_(0, *sent.unbind())
        return given[0] if given else None


# By request table. A draft model shares the target's.
POOLS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def pool_of(table: Any) -> Any:
    return POOLS.get(table)
