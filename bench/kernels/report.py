"""What a suite hands back: tables of rows, and the targets that its figures must meet."""

import math
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from bench.kernels.sass import Counts

Row = dict[str, Any]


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


@dataclass
class Report:
    tables: dict[str, list[Row]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        parts = []
        for title, rows in self.tables.items():
            cells = [{name: _cell(value) for name, value in row.items()} for row in rows]
            parts.append(f"{title}\n\n{tabulate(cells, 'keys', 'github', floatfmt='.4g')}")
        return "\n\n".join(parts + self.notes)


def count_columns(counts: Counts) -> Row:
    return {
        "instructions": counts.instructions,
        "loads": sum(counts.loads.values()),
        "loads by bits": counts.loads,
        "stores": sum(counts.stores.values()),
        "stores by bits": counts.stores,
        "registers": counts.registers,
        "spill bytes": counts.spill_bytes,
    }


def _cell(value: Any) -> Any:
    if isinstance(value, dict):
        return ", ".join(f"{count:.4g} x {bits}" for bits, count in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list) else value
