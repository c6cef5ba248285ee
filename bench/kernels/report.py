"""What a suite hands back: tables of rows, and the targets that its figures must meet."""

from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from ..targets import Target

Row = dict[str, Any]


@dataclass
class Report:
    tables: dict[str, list[Row]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        parts = [
            f"{title}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.4g')}"
            for title, rows in self.tables.items()
        ]
        return "\n\n".join(parts + self.notes)
