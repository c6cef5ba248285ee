"""The figures that `--check` holds a benchmark to."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    limit: float
    at_least: bool = False

    @property
    def margin(self) -> float:
        """How many times over the target is met. Below 1 is a miss."""
        have, need = (self.value, self.limit) if self.at_least else (self.limit, self.value)
        return have / need if need else math.inf

    @property
    def met(self) -> bool:
        return self.margin >= 1

    def __str__(self) -> str:
        bound = "at least" if self.at_least else "at most"
        verdict = "met" if self.met else "MISSED"
        return f"{self.name}: {self.value:.3g} ({bound} {self.limit:.3g}: {verdict})"
