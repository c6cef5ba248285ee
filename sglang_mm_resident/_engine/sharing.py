"""Read once: groups a step's decode rows by prefix, and decides whether sharing pays."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from sglang_mm_resident._state.staging import upload
from sglang_mm_resident.kernels._step_attention import plan

# What a layer must not read again, on a GPU. `kernels --suite shared` measures it.
_LEAST_BYTES, _LEAST_SHARE = 64 * 2**20, 1 / 3


@dataclass(frozen=True)
class Rule:
    """Sharing leaves each row in parts, which every layer must then join."""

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

    def __init__(self, tiling: plan.Tiling, itemsize: int, device: torch.device) -> None:
        least_keys = _LEAST_BYTES // tiling.key_bytes(itemsize) if device.type == "cuda" else 0
        self.tiling, self.rule = tiling, Rule(least_keys, _LEAST_SHARE)
        self.table = torch.zeros(tiling.table_size, dtype=torch.int32, device=device)
        self._common: dict[tuple[Prefix, Prefix], int] = {}
        self._rows: Sequence[Prefix] = []
        self._spared = 0

    def prepare(self, rows: Sequence[Prefix], lengths: Sequence[int]) -> int:
        """The keys that sharing spares a step, or 0. Call it on the stream that will run them."""
        if rows != self._rows:
            self._rows = rows
            self._spared = self._plan(lengths)
        return self._spared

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
        packed = plan.table(order, spans, self.tiling)
        upload([packed], self.table.device, into=self.table.view(torch.uint8))
        return spared
