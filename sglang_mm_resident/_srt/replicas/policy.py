"""Chooses each request's replica, by the work that it would be spared there and by the load."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Literal, NamedTuple

from sglang_mm_resident._srt.replicas.parts import Part

Outcome = Literal["hits", "spills", "misses"]

MOST_PARTS = 1 << 16
# A few more rows hardly slow a step, so a replica is not busier for this many more requests.
SLACK = 8
# A part is common once it has drawn this many requests past an idler replica.
POPULAR = 128
_REPLY = 256  # the work of a typical reply, in prompt tokens
_MOST_SENT = 1024


class Load(NamedTuple):
    """What a replica last reported."""

    requests: int = 0
    time: float = 0.0


class _Sent(NamedTuple):
    time: float
    work: int


@dataclass(slots=True)
class _Held:
    replicas: int = 0  # a bit for each
    drawn: float = 0.0  # at 1 it is common: worth a copy on every replica


class Policy:
    """It remembers where parts were sent. A replica may have evicted one since, and then does
    the work that any other would have done.
    """

    def __init__(self, replicas: int) -> None:
        self._held: OrderedDict[int, _Held] = OrderedDict()
        # The newest come first.
        self._sent = [deque([_Sent(0.0, 0)], _MOST_SENT) for _ in range(replicas)]

    def choose(
        self, parts: Sequence[Part], loads: Sequence[Load], now: float
    ) -> tuple[int, Outcome]:
        replicas = range(len(self._sent))
        known = [(self._held[key], work) for key, work, _ in parts if key in self._held]
        new_media = sum(p.work for p in parts if p.is_embedding and p.key not in self._held)
        spared = [sum(work for held, work in known if held.replicas >> r & 1) for r in replicas]
        common = all(held.drawn >= 1 for held, _ in known)
        busy = [self._in_flight(r, loads[r]) for r in replicas]
        least = min(busy)

        def cost(replica: int) -> tuple[int, int, float]:
            sent = self._sent[replica]
            ahead = sum(one.work for one in islice(sent, max(busy[replica] - least - SLACK, 0)))
            return 0 if common else ahead - spared[replica], busy[replica], sent[0].time

        chosen = min(replicas, key=cost)
        # A logo or a system prompt would otherwise gather every new page on its replica.
        for held, _ in known:
            held.drawn += new_media / max(*spared, 1) + (busy[chosen] > least) / POPULAR
        self.record(chosen, parts, now)
        if not known or (common and new_media):
            return chosen, "misses"
        return chosen, "hits" if spared[chosen] == max(spared) else "spills"

    def record(self, replica: int, parts: Sequence[Part], now: float) -> None:
        """Note a request that was sent there, whoever chose."""
        work = _REPLY
        for part in parts:
            held = self._held.setdefault(part.key, _Held())
            self._held.move_to_end(part.key)
            if not held.replicas >> replica & 1:
                held.replicas |= 1 << replica
                work += part.work
        while len(self._held) > MOST_PARTS:
            self._held.popitem(last=False)
        self._sent[replica].appendleft(_Sent(now, work))

    def forget(self) -> None:
        self._held.clear()

    def _in_flight(self, replica: int, load: Load) -> int:
        unreported = takewhile(lambda one: one.time > load.time, self._sent[replica])
        return load.requests + sum(1 for _ in unreported)
