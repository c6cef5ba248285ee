"""Compares two replays token by token, to tell a rounding tie from a fault."""

import itertools
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ..prefixes import common_length
from .records import Record
from .tasks import probes

# In nats. bfloat16 holds a logit between 16 and 32 in steps of 0.125.
_LEAST_LIMIT = 0.25
_OVER_THE_FLOOR = 3
# A mean over many steps varies far less than the worst step does, so its limit is closer.
_LEAST_NOISE_LIMIT, _NOISE_OVER_THE_FLOOR, _FEWEST_STEPS = 0.11, 1.75, 50
_EXACT = 1e-4
# Probes are long and repetitive, so rounding moves their worst step more. Their mean judges them.
_LEAST_PROBE_LIMIT = 1.0


@dataclass(frozen=True)
class Parting:
    """How two replies to one request differ. The figures are differences of log-probs."""

    same: bool
    token: int | None = None  # the first that differs, from 1; None without log-probs
    margin: float = 0  # by how much the surer server preferred its own token there
    drift: float = 0  # the largest disagreement on a token that both chose before it
    shifts: tuple[float, ...] = ()  # at each step with one history: of the likeliest tokens' logits
    overruns: bool = False  # one reply goes on where the other, with the same tokens, stopped

    @property
    def distance(self) -> float:
        return max(self.margin, self.drift)


def between(a: Record, b: Record) -> Parting:
    if not (a.tokens and b.tokens):
        return Parting(a.response == b.response)
    shared = common_length(a.tokens, b.tokens)
    steps = zip(a.tokens[:shared], a.logprobs, b.logprobs, strict=False)
    drift = max((abs(_of(x, token) - _of(y, token)) for token, x, y in steps), default=0)
    pairs = itertools.islice(zip(a.logprobs, b.logprobs, strict=False), shared + 1)
    shifts = tuple(_shift(x, y) for x, y in pairs if len(x.keys() & y.keys()) > 1)
    sides = [each.logprobs[shared] for each in (a, b) if each.logprobs[shared:]]
    if shared == min(len(a.tokens), len(b.tokens)):
        same = (a.tokens, a.response) == (b.tokens, b.response)
        return Parting(same, None, 0, drift, shifts, overruns=not same)
    if not sides:
        return Parting(False, drift=drift)
    margin = max(abs(_of(top, a.tokens[shared]) - _of(top, b.tokens[shared])) for top in sides)
    return Parting(False, shared + 1, margin, drift, shifts)


def limit(floor: Iterable[Parting]) -> float:
    """The distance that rounding explains, given a server's partings from itself."""
    return max([_LEAST_LIMIT, *(_OVER_THE_FLOOR * each.distance for each in floor)])


def beyond(found: Mapping[str, Parting], limit: float) -> list[str]:
    def limit_of(id_: str) -> float:
        return max(limit, _LEAST_PROBE_LIMIT) if id_.startswith(probes.PREFIX) else limit

    return [id_ for id_, each in found.items() if each.distance > limit_of(id_)]


def noise(found: Mapping[str, Parting]) -> float:
    """The mean shift of the probes or of the rest, whichever is larger. 0 if steps are too few.

    A server repeats itself exactly until its batches differ, and such steps show no rounding.
    """
    groups: dict[bool, list[float]] = {False: [], True: []}
    for id_, each in found.items():
        groups[id_.startswith(probes.PREFIX)] += (x for x in each.shifts if x > _EXACT)
    return max(statistics.fmean(x) if len(x) >= _FEWEST_STEPS else 0 for x in groups.values())


def noise_limit(floor: Mapping[str, Parting]) -> float:
    return max(_LEAST_NOISE_LIMIT, _NOISE_OVER_THE_FLOOR * noise(floor))


def _shift(a: dict[int, float], b: dict[int, float]) -> float:
    """Log-probs fix logits only up to a constant, so it is the spread of their differences."""
    return statistics.stdev(a[token] - b[token] for token in a.keys() & b.keys())


def _of(likeliest: dict[int, float], token: int) -> float:
    """A token that is not among them is at most as likely as the last."""
    return likeliest.get(token, min(likeliest.values(), default=0))
