"""What a worker reports under `mm_resident` in /server_info.

Counts are summed over data-parallel ranks; facts are the same on every rank. A dotted name
nests: "moe.stock_calls" is reported as {"moe": {"stock_calls": ...}}.
"""

from collections import defaultdict
from typing import Any

counts: defaultdict[str, int] = defaultdict(int)
facts: dict[str, str | bool] = {}


def snapshot(deltas_uploaded: int) -> dict[str, Any]:
    report: dict[str, Any] = {
        "deltas_uploaded": deltas_uploaded,
        "decode_steps": counts.get("steps_by_mode.decode", 0),
        "stock_steps": counts.get("stock_steps_by_mode.decode", 0),
        "steps_by_mode": {},
        "stock_steps_by_mode": {},
    }
    for name, value in (*facts.items(), *counts.items()):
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
