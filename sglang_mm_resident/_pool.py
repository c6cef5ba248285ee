"""Each request slot's MRoPE delta, resident on the device, and the positions that follow from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sglang_mm_resident.kernels import _positions
from sglang_mm_resident.kernels._backend import backend_name

PADDING_SLOT = 0


class PromptSpan(NamedTuple):
    """Positions that no delta can give, such as an image's grid: (3, n) from token `start`."""

    start: int
    positions: np.ndarray


class DeltaPool:
    """Admission only takes a note on the host. The next read sends all notes in one copy, on the
    stream that reads them, so a write never races with a forward that is still running.
    """

    def __init__(self, num_slots: int, device: torch.device | str) -> None:
        self.deltas = torch.zeros(num_slots, dtype=torch.int64, device=device)
        self.backend = backend_name(self.deltas)
        self.uploaded = 0
        self._device = self.deltas.device
        self._pinned = self._device.type != "cpu"
        self._known = [0] * num_slots
        self._owners: list[object] = [None] * num_slots
        self._pending: dict[int, int] = {}
        triton = self.backend == "triton"
        self._decode = _positions.decode_triton if triton else _positions.decode_torch
        self._uniform = _positions.uniform_triton if triton else _positions.uniform_torch
        self._ragged = _positions.ragged_triton if triton else _positions.ragged_torch

    def admit(self, slot: int, delta: int, owner: object) -> None:
        """Give `slot` to `owner`. A later chunk, or text after text, sends nothing."""
        if delta == self._known[slot] and (delta == 0 or owner == self._owners[slot]):
            return
        if slot <= PADDING_SLOT:
            raise ValueError(f"slot {slot} belongs to no request; the padding row keeps delta 0")
        self._known[slot] = self._pending[slot] = delta
        self._owners[slot] = owner

    def fork(self, leader: int, followers: Sequence[int]) -> None:
        for slot in followers:
            self.admit(slot, self._known[leader], self._owners[leader])

    def decode(self, seq_lens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        if self._pending:
            self._upload()
        return self._decode(seq_lens, slots, self.deltas)

    def uniform(self, indices: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        """Positions of the tokens at `indices`, the same number of them in every row."""
        if indices.numel() % max(slots.numel(), 1):
            raise ValueError(f"{indices.numel()} tokens do not split over {slots.numel()} rows")
        if self._pending:
            self._upload()
        return self._uniform(indices, slots, self.deltas)

    def text(self, indices: torch.Tensor) -> torch.Tensor:
        """Positions of a step whose rows all have delta 0."""
        if self._pending:
            self._upload()
        return _positions.on_three_axes(indices)

    def ragged(
        self,
        indices: torch.Tensor,
        slots: torch.Tensor,
        starts: torch.Tensor,
        lengths: torch.Tensor,
        spans: Sequence[PromptSpan] = (),
    ) -> torch.Tensor:
        """Positions of rows of any length; `spans`, in order, overrule the delta."""
        if not spans:
            if self._pending:
                self._upload()
            return self._ragged(indices, slots, self.deltas, starts, lengths)

        given = spans[0][1] if len(spans) == 1 else np.concatenate([s[1] for s in spans], axis=1)
        count = given.shape[1]
        if count == indices.numel():
            return self._upload(given)
        first, last = spans[0], spans[-1]
        if last.start + last.positions.shape[1] - first.start == count:
            sent = self._upload(given)
            out = self._ragged(indices, slots, self.deltas, starts, lengths)
            out.narrow(1, first.start, count).copy_(sent)
            return out
        columns = np.concatenate([np.arange(at, at + part.shape[1]) for at, part in spans])
        sent = self._upload(np.vstack((given, columns)))
        out = self._ragged(indices, slots, self.deltas, starts, lengths)
        return out.index_copy_(1, sent[3], sent[:3])

    def _upload(self, cargo: np.ndarray = np.empty((0, 0), np.int64)) -> torch.Tensor:  # noqa: B008
        """Send the pending deltas and `cargo` in one non-blocking copy; return the cargo."""
        pending, size = self._pending, cargo.size
        count = len(pending)
        # A fresh buffer each time: torch's pinned allocator reuses it only after the copy has run.
        staged = torch.empty(size + 2 * count, dtype=torch.int64, pin_memory=self._pinned)
        words = staged.numpy()
        words[:size].reshape(cargo.shape)[...] = cargo
        words[size:] = (*pending, *pending.values())
        sent = staged.to(self._device, non_blocking=True)
        if count:
            sent, slots, deltas = sent.split_with_sizes((size, count, count))
            self.deltas.index_copy_(0, slots, deltas)
            self.uploaded += count
            pending.clear()
        return sent.view(cargo.shape)
