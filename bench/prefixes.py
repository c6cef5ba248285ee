"""How far two texts, or two lists of tokens, agree."""

import itertools
import operator
from collections.abc import Iterable


def common_length(first: Iterable[object], second: Iterable[object]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
