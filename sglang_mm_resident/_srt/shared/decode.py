"""Read once: groups a step's decode rows by prefix, and decides whether sharing pays."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.shared.prefixes import can_share, common_length, key_of
from sglang_mm_resident._state.staging import upload
from sglang_mm_resident.kernels._shared_attention import plan

# Tails grow by a key a step, and a new plan moves the long ones into tasks.
_PLAN_STEPS = 256

STEPS = status.Counter("shared.decode.steps", "Decode steps that read a prefix once for its rows")
SPARED = status.Counter("shared.keys_not_read", "Keys that a layer did not read for each row")


@dataclass(frozen=True)
class Rule:
    """Sharing adds a kernel to each layer, and reads the other keys a little slower than stock."""

    least_keys: int
    least_share: float

    def pays(self, spared: int, keys: int) -> bool:
        return spared > max(self.least_keys, self.least_share * keys)


class Prefix:
    """The part of a prompt that the prefix cache holds, so that equal tokens have equal slots."""

    def __init__(self, req: Any) -> None:
        self.held = req.kv.cache_protected_len
        self.key = key_of(req, self.held if can_share(req) else 0)
        # Any order of whole tokens puts the rows that share a prefix next to each other.
        tokens = self.key.raw_token_ids().tobytes()
        self.rank = (self.key.extra_key or "", self.key.cache_salt or "", tokens)


class Groups:
    """The plan of the running batch. It is uploaded only when that batch changes."""

    def __init__(self, tiling: plan.Tiling, rule: Rule, device: torch.device) -> None:
        self.tiling, self.rule = tiling, rule
        self.table = torch.zeros(tiling.table_size, dtype=torch.int32, device=device)
        self.active = False  # only while a decode step that shares is being launched
        self._prefixes: WeakKeyDictionary[Any, Prefix] = WeakKeyDictionary()
        self._common: dict[tuple[Prefix, Prefix], int] = {}
        self._rows: list[Prefix] = []
        self._steps_left = self._spared = 0

    def prepare(self, reqs: Sequence[Any]) -> int:
        """The keys that sharing spares, or 0. Call it on the stream that will run the step."""
        rows = [self._prefix(req) for req in reqs]
        if rows != self._rows or not self._steps_left:
            self._rows, self._steps_left = rows, _PLAN_STEPS
            self._spared = self._plan(reqs)
        self._steps_left -= 1
        return self._spared

    @contextlib.contextmanager
    def sharing(self, spared: int) -> Iterator[None]:
        STEPS.add()
        SPARED.add(spared)
        self.active = True
        try:
            yield
        finally:
            self.active = False

    def forget(self) -> None:
        """A capture runs the kernels, and must not follow the plan of a larger batch."""
        self.table.zero_()
        self._steps_left = 0

    def _prefix(self, req: Any) -> Prefix:
        prefix = self._prefixes.get(req)
        if prefix is None or prefix.held != req.kv.cache_protected_len:
            prefix = self._prefixes[req] = Prefix(req)
        return prefix

    def _plan(self, reqs: Sequence[Any]) -> int:
        ranks = [prefix.rank for prefix in self._rows]
        order = sorted(range(len(reqs)), key=ranks.__getitem__)
        known = self._common
        self._common = {
            (a, b): known[a, b] if (a, b) in known else common_length(a.key, b.key)
            for a, b in itertools.pairwise(self._rows[row] for row in order)
        }
        spans = plan.shared_spans(list(self._common.values()))
        if not spans:
            return 0
        lengths = [req.seqlen for req in reqs]  # at most one behind the device's
        spared = plan.keys_spared(spans, self.tiling)
        if not self.rule.pays(spared, sum(lengths)):
            return 0
        packed = plan.table(order, lengths, spans, self.tiling)
        upload([packed], self.table.device, into=self.table.view(torch.uint8))
        return spared
