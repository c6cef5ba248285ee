"""Judges a running server by `mm_resident` in its /server_info."""

from collections.abc import Iterator
from typing import Any

from sglang_mm_resident._control import Control
from sglang_mm_resident._excuses import Excuse
from sglang_mm_resident._features import FEATURES, OTHER_FAMILY, Feature, Verdict

Report = dict[str, Any]

_SEE_LOG = "the reason is in the server's log"


class NoReport(Exception):
    pass


def fetch(url: str) -> Report:
    info = Control(NoReport).get(url, "/server_info")
    if not info.get("mm_resident"):
        raise NoReport(f"{url} runs without our plugin: its /server_info has no mm_resident")
    return info["mm_resident"]


def verdicts(report: Report) -> dict[str, Verdict]:
    return {feature.name: _verdict(report, feature) for feature in FEATURES}


def _verdict(report: Report, feature: Feature) -> Verdict:
    if feature.name == "positions":
        if report.get("active"):
            return Verdict("on")
        return Verdict("off", report.get("positions", {}).get("reason", _SEE_LOG))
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
        if not _should_serve(report, feature):
            continue
        if state == "off":
            yield f"{feature.name} should serve, and is off: {why}.{_remedy(feature)}"
        elif causes := _left_to_stock(report, feature, skip=feature.passing_causes):
            yield f"{feature.name} is on, yet leaves work to stock code: {causes}; {_SEE_LOG}."
    if all(found[feature.name].state == "off" for feature in FEATURES if feature.switch):
        yield "every feature that has a switch is off."


def notes(report: Report) -> Iterator[str]:
    """Counts never fall, so work that was rightly left to stock must not fail the server."""
    for feature in FEATURES:
        if _verdict(report, feature).state == "on" and (causes := _left_to_stock(report, feature)):
            yield f"Left to stock code by {feature.name} since the launch: {causes}."


def _should_serve(report: Report, feature: Feature) -> bool:
    if (asked := _asked(report, feature)) is not None:
        return asked
    if feature.by_family and any(_is_excused(report, *each) for each in OTHER_FAMILY.items()):
        return False
    return feature.by_default and not _is_excused(report, feature.name, feature.excuses)


def _is_excused(report: Report, name: str, excuses: tuple[Excuse, ...]) -> bool:
    return report.get(name, {}).get("reason_code") in [excuse.code for excuse in excuses]


def _remedy(feature: Feature) -> str:
    if feature.switch is None:
        return ""
    variable = feature.switch.variable
    change = f"set {variable}=0" if feature.by_default else f"unset {variable}"
    return f" If that is meant, {change} for the server."


def _left_to_stock(report: Report, feature: Feature, skip: tuple[str, ...] = ()) -> str:
    """The other counters of stock's work are sums of these."""
    path = "stock_steps_by_mode" if feature.name == "positions" else f"{feature.name}.stock_reasons"
    counts = report
    for name in path.split("."):
        counts = counts.get(name) or {}
        if not isinstance(counts, dict):  # a fusion is a bool, and has no counts
            return ""
    return ", ".join(f"{path}.{cause} is {n}" for cause, n in counts.items() if cause not in skip)
