"""Which of our features a server has on, from `mm_resident` in its /server_info."""

from typing import Any


def active(report: dict[str, Any] | None, prefix: str = "") -> set[str]:
    """What serves, as opposed to `switches`, which says what was asked for."""
    found = set()
    for name, value in (report or {}).items():
        if value is True:
            found.add(f"{prefix}{name}".removesuffix(".enabled"))
        elif isinstance(value, dict) and name != "switches":
            found |= active(value, f"{prefix}{name}.")
    return found


def at(report: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        report = report.get(name) if isinstance(report, dict) else None
    return report


def changes(before: dict[str, Any] | None, now: dict[str, Any] | None) -> list[str]:
    then, today = active(before), active(now)
    return [
        f"{name} was on, and is now off" if name in then else f"{name} was off, and is now on"
        for name in sorted(then ^ today)
    ]
