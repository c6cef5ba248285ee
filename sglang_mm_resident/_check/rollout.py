"""Judges a running server by `mm_resident` in its /server_info."""

from collections.abc import Iterator
from typing import Any

from sglang_mm_resident._control import Control
from sglang_mm_resident._features import FEATURES, Feature, Verdict

Report = dict[str, Any]

_SEE_LOG = "the reason is in the server's log"


class NoReport(Exception):
    pass


def fetch(url: str) -> Report:
    info = Control(NoReport).get(url.rstrip("/"), "/server_info")
    if not info.get("mm_resident"):
        raise NoReport(f"{url} runs without our plugin: its /server_info has no mm_resident")
    return info["mm_resident"]


def verdicts(report: Report) -> dict[str, Verdict]:
    return {feature.name: _verdict(report, feature) for feature in FEATURES}


def _verdict(report: Report, feature: Feature) -> Verdict:
    if feature.name == "positions":
        return Verdict("on") if report.get("active") else Verdict("off", _SEE_LOG)
    whole, _, part = feature.name.partition(".")
    section = report.get(whole, {})
    unreported = "the server does not report it"
    if part:
        if not section.get("enabled"):
            return Verdict("off", f"{whole} is off")
        found = section.get(part, {})
        if isinstance(found, bool):  # a fusion, whose reason is beside it
            found = {"enabled": found, "reason": section.get(f"{part}_reason")}
        section = found
    if section.get("enabled"):
        return Verdict("on", section.get("reason") or "")
    if feature.switch and _asked(report, feature) is False:
        unreported = f"{feature.switch.variable} is off"
    return Verdict("off", section.get("reason") or unreported)


def _asked(report: Report, feature: Feature) -> bool | None:
    return report.get("switches", {}).get(feature.switch.variable) if feature.switch else None


def faults(report: Report) -> Iterator[str]:
    found = verdicts(report)
    for feature in FEATURES:
        state, why = found[feature.name]
        if state == "off" and _should_serve(feature, _asked(report, feature), why):
            yield f"{feature.name} should serve, and is off: {why}.{_remedy(feature)}"
    if all(found[feature.name].state == "off" for feature in FEATURES if feature.switch):
        yield "every feature that has a switch is off."
    for counter, count in _left_to_stock(report):
        yield f"work was left to stock code: {counter} is {count}."


def _should_serve(feature: Feature, asked: bool | None, reason: str) -> bool:
    if asked is not None:
        return asked
    return feature.by_default and not any(excuse in reason for excuse in feature.excuses)


def _remedy(feature: Feature) -> str:
    if feature.switch is None:
        return ""
    variable = feature.switch.variable
    change = f"set {variable}=0" if feature.by_default else f"unset {variable}"
    return f" If that is meant, {change} for the server."


def _left_to_stock(section: Report, path: str = "") -> Iterator[tuple[str, int]]:
    """The other counters of stock's work are sums of these."""
    for name, value in section.items():
        if name in ("stock_reasons", "stock_steps_by_mode"):
            yield from ((f"{path}{name}.{label}", n) for label, n in value.items() if n)
        elif isinstance(value, dict):
            yield from _left_to_stock(value, f"{path}{name}.")
