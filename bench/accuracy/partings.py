"""Compares two replays token by token, to tell a rounding tie from a fault."""

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from .records import Record

# In nats. bfloat16 holds a logit between 16 and 32 in steps of 0.125.
_LEAST_LIMIT = 0.25
_OVER_THE_FLOOR = 3


@dataclass(frozen=True)
class Parting:
    """How two replies to one request differ. Both figures are differences of log-probs."""

    same: bool
    token: int | None = None  # the first that differs, from 1; None without log-probs
    margin: float = 0  # by how much the surer server preferred its own token there
    drift: float = 0  # the largest disagreement on a token that both chose before it

    @property
    def distance(self) -> float:
        return max(self.margin, self.drift)


def between(a: Record, b: Record) -> Parting:
    if not (a.tokens and b.tokens):
        return Parting(a.response == b.response)
    shared = common_length(a.tokens, b.tokens)
    steps = zip(a.tokens[:shared], a.logprobs, b.logprobs, strict=False)
    drift = max((abs(_of(x, token) - _of(y, token)) for token, x, y in steps), default=0)
    sides = [each.logprobs[shared] for each in (a, b) if each.logprobs[shared:]]
    if shared == min(len(a.tokens), len(b.tokens)) or not sides:
        return Parting(a.tokens == b.tokens, drift=drift)
    margin = max(abs(_of(top, a.tokens[shared]) - _of(top, b.tokens[shared])) for top in sides)
    return Parting(False, shared + 1, margin, drift)


def limit(floor: Iterable[Parting]) -> float:
    """The distance that rounding explains, given a server's partings from itself."""
    return max([_LEAST_LIMIT, *(_OVER_THE_FLOOR * each.distance for each in floor)])


def common_length(first: Iterable[object], second: Iterable[object]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _of(likeliest: dict[int, float], token: int) -> float:
    """A token that is not among them is at most as likely as the last."""
    return likeliest.get(token, min(likeliest.values(), default=0))
