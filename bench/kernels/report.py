"""What a suite hands back: tables of rows, and the targets that its figures must meet."""

from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from ..targets import Target
from .sass import Counts

Row = dict[str, Any]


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
