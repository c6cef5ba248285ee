"""What a process reports under `mm_resident` in /server_info, and how a feature declares it.

Counts are summed over data-parallel ranks and tokenizer workers; facts are the same on every rank.
A dotted name nests: "moe.stock_calls" is reported as {"moe": {"stock_calls": ...}}. In /metrics it
is sglang:mm_resident_moe_stock_calls_total.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sglang_mm_resident._excuses import Excused

logger = logging.getLogger(__name__)

counts: defaultdict[str, int] = defaultdict(int)
facts: dict[str, str | bool] = {}
declared: dict[str, "Series"] = {}


class Series:
    def __init__(self, name: str, meaning: str) -> None:
        self.name, self.meaning = name, meaning
        declared[name] = self


class Counter(Series):
    def add(self, amount: int = 1) -> None:
        counts[self.name] += amount


class Level(Series):
    """A number that also falls, such as the bytes in a cache."""

    def set(self, value: int) -> None:
        counts[self.name] = value


class Labelled(Series):
    """One counter for each label. /metrics calls it `reason`, or `x` if the name ends in _by_x."""

    def add(self, label: str) -> None:
        counts[f"{self.name}.{label}"] += 1


class Reasons(Labelled):
    """Why `work` was left to stock. Each reason is counted, and logged the first time."""

    def __init__(self, feature: str, work: str, **explanations: str) -> None:
        super().__init__(f"{feature}.stock_reasons", f"Times that {work} was left to stock code")
        self._work, self.explanations = work, explanations

    def add(self, label: str) -> None:
        super().add(label)
        log_once(f"{self._work} runs on stock code: {self.explanations[label]}", logging.WARNING)


def zero(section: str) -> None:
    """A counter is reported from its first change, or from this call for its section."""
    for name, series in declared.items():
        if name.rpartition(".")[0] == section and isinstance(series, Counter | Level):
            counts[name] += 0


def decide(feature: str, reason: str | None, *, log: bool = True) -> bool:
    """Report a feature as on, or as off for `reason`. Returns whether it is on."""
    facts[f"{feature}.enabled"] = reason is None
    if reason:
        explain(feature, reason)
        if log:
            logger.info("mm_resident: %s is left to stock code: %s", feature, reason)
    else:
        zero(feature)
    return reason is None


def explain(feature: str, reason: str) -> None:
    facts[f"{feature}.reason"] = str(reason)
    if isinstance(reason, Excused):
        facts[f"{feature}.reason_code"] = reason.code


@functools.cache
def log_once(message: str, level: int = logging.INFO) -> None:
    logger.log(level, "mm_resident: %s", message)


def states() -> dict[str, bool]:
    """Each feature, and each part of one, with whether it is on."""
    return {
        "positions" if name == "active" else name.removesuffix(".enabled"): value
        for name, value in facts.items()
        if isinstance(value, bool)
    }


def snapshot(deltas_uploaded: int) -> dict[str, Any]:
    """A scheduler's report."""
    return {
        "deltas_uploaded": deltas_uploaded,
        "decode_steps": counts.get("steps_by_mode.decode", 0),
        "stock_steps": counts.get("stock_steps_by_mode.decode", 0),
        "steps_by_mode": {},
        "stock_steps_by_mode": {},
        **nested({**facts, **counts}),
    }


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    report: dict[str, Any] = {}
    for name, value in values.items():
        *parents, leaf = name.split(".")
        section = report
        for parent in parents:
            section = section.setdefault(parent, {})
        section[leaf] = value
    return report


def total(reports: list[dict[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for name in dict.fromkeys(name for report in reports for name in report):
        values = [report[name] for report in reports if name in report]
        if isinstance(values[0], dict):
            merged[name] = total(values)
        else:
            merged[name] = values[0] if isinstance(values[0], str | bool) else sum(values)
    return merged
