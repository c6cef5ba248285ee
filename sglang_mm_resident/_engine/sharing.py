"""Read once: groups a step's decode rows by prefix, and decides whether sharing pays."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from sglang_mm_resident._state.staging import upload
from sglang_mm_resident.kernels._shared_attention import plan

# Tails grow by a key a step, and a new plan moves the long ones into tasks.
_PLAN_STEPS = 256


@dataclass(frozen=True)
class Rule:
    """Sharing adds a kernel to each layer, and reads the other keys a little slower than stock."""

    least_keys: int
    least_share: float

    def pays(self, spared: int, keys: int) -> bool:
        return spared > max(self.least_keys, self.least_share * keys)


class Prefix(Protocol):
    """The part of a row in which equal tokens have equal cache slots."""

    rank: Any  # in this order, rows that share a prefix stand together

    def common(self, other: Any) -> int: ...


class Groups:
    """The plan of the running batch. It is uploaded only when that batch changes."""

    def __init__(self, tiling: plan.Tiling, rule: Rule, device: torch.device) -> None:
        self.tiling, self.rule = tiling, rule
        self.table = torch.zeros(tiling.table_size, dtype=torch.int32, device=device)
        self._common: dict[tuple[Prefix, Prefix], int] = {}
        self._rows: Sequence[Prefix] = []
        self._steps_left = self._spared = 0

    def prepare(self, rows: Sequence[Prefix], lengths: Sequence[int], steps: int) -> int:
        """The keys that sharing spares a step, or 0. Call it on the stream that will run them.

        No length may be above the device's.
        """
        if rows != self._rows or self._steps_left <= 0:
            self._rows, self._steps_left = rows, _PLAN_STEPS
            self._spared = self._plan(lengths)
        self._steps_left -= steps
        return self._spared

    def forget(self) -> None:
        self.table.zero_()
        self._steps_left = 0

    def _plan(self, lengths: Sequence[int]) -> int:
        ranks = [prefix.rank for prefix in self._rows]
        order = sorted(range(len(ranks)), key=ranks.__getitem__)
        known = self._common
        self._common = {
            (a, b): known[a, b] if (a, b) in known else a.common(b)
            for a, b in itertools.pairwise(self._rows[row] for row in order)
        }
        spans = plan.shared_spans(list(self._common.values()))
        if not spans:
            return 0
        spared = plan.keys_spared(spans, self.tiling)
        if not self.rule.pays(spared, sum(lengths)):
            return 0
        packed = plan.table(order, lengths, spans, self.tiling)
        upload([packed], self.table.device, into=self.table.view(torch.uint8))
        return spared


class Split:
    """Splits a mixed step's attention: the backend takes the prompts, and our kernel the rest.

    `keys` and `starts` show the backend each decode row as an empty slot, like its padding.
    `window` shows our kernel where those rows are. Graphs hold the addresses of all three. The
    backend's own metadata is not touched, so a step is right whether or not it ends up sharing.
    """

    def __init__(self, slots: int, device: torch.device) -> None:
        self._slots = slots
        self._bytes, (self.window, self.keys, self.starts) = upload(self._arrays([], [], 0), device)

    def place(self, cached: Sequence[int], new: Sequence[int], decode_rows: int) -> None:
        """Takes each row's cached and new tokens. Call it on the stream that will run the step."""
        upload(self._arrays(cached, new, decode_rows), self._bytes.device, into=self._bytes)

    def _arrays(self, cached: Sequence[int], new: Sequence[int], rows: int) -> list[np.ndarray]:
        prompts = len(new) - rows
        tokens = sum(new[:prompts])
        keys, starts = np.zeros(self._slots, np.int32), np.full(self._slots + 1, tokens, np.int32)
        keys[:prompts] = np.add(cached[:prompts], new[:prompts])
        starts[: prompts + 1] = np.cumsum([0, *new[:prompts]])
        return [np.array([tokens, prompts, rows], np.int32), keys, starts]
