"""What a suite hands back: tables of rows, and the targets that its figures must meet."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    limit: float  # the most that it may be

    @property
    def met(self) -> bool:
        return self.value <= self.limit

    def __str__(self) -> str:
        verdict = "met" if self.met else "MISSED"
        return f"{self.name}: {self.value:.3g} (at most {self.limit:.3g}: {verdict})"


@dataclass
class Report:
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(
        self, title: str, case: str, figures: Mapping[str, float], limit: float | None = None
    ) -> float:
        """Ours comes first, and less is better. Returns it over the best of its peers'."""
        ours, *peers = figures.values()
        ratio = ours / min(peers)
        self.tables.setdefault(title, []).append({"case": case, **figures, "gain": 1 / ratio})
        if limit:
            self.targets.append(Target(f"{title}: {case}, ours over the best peer", ratio, limit))
        return ratio

    def __str__(self) -> str:
        parts = [
            f"{title}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.4g')}"
            for title, rows in self.tables.items()
        ]
        return "\n\n".join(parts + self.notes)
