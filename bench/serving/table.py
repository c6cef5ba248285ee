"""The comparison as Markdown, with its verdict last."""

import shlex
from collections.abc import Sequence

from tabulate import tabulate

from .results import Results
from .stats import CONFIDENCE, Estimate

_LARGE_CHANGE = 0.1


def render(results: Results, estimates: Sequence[Estimate]) -> str:
    label = results.setup.label("candidate")
    columns = [
        "Metric",
        "stock",
        label,
        f"{label} / stock",
        f"{CONFIDENCE:.0%} interval",
        "Verdict",
    ]
    rows = [
        (
            f"{each.metric.name} ({each.metric.unit})",
            *(f"{figure:,.2f}" for figure in (each.baseline, each.candidate)),
            f"{each.ratio:.3f}",
            _interval(each),
            each.verdict,
        )
        for each in estimates
    ]
    alignment = ("left", "right", "right", "right", "right", "left")
    table = tabulate(rows, columns, "pipe", disable_numparse=True, colalign=alignment)
    facts = "\n".join(f"- {name}: {text}" for name, text in _facts(results).items() if text)
    return "\n\n".join([facts, table, _conclusion(label, estimates)])


def _facts(results: Results) -> dict[str, str]:
    setup, machine, last = results.setup, results.machine, results.rounds[-1].candidate
    per_request = (last.input_tokens, last.image_tokens, last.output_tokens)
    tokens_in, of_images, tokens_out = (round(count / setup.prompts) for count in per_request)
    images = f" ({of_images} for the image)" if of_images else ""
    return {
        "Model": " ".join([last.model, *map(shlex.quote, setup.server_flags)]),
        "Workload": f"{setup.preset}, {setup.prompts} prompts at concurrency {setup.concurrency}, "
        f"on average {tokens_in} tokens in{images} and {tokens_out} out",
        "Rounds": f"{len(results.rounds)}, on SGLang {last.sglang}",
        "Client" if setup.urls else "Machine": f"{machine.get('cpu')}; GPU: {machine.get('gpu')}",
        "Servers": " and ".join(setup.urls.values()) + ", never restarted" if setup.urls else "",
        "The servers differ in": ", ".join(results.differing_settings),
        "Switches": " ".join(f"{name}={on:d}" for name, on in setup.switches.items()),
        "Our server's counters": counters(last.mm_resident or {}),
    }


def counters(report: dict[str, object], prefix: str = "") -> str:
    """Those that are set. They show which of our code ran."""
    parts = (
        counters(value, f"{prefix}{name}.")
        if isinstance(value, dict)
        else f"{prefix}{name}={value}"
        for name, value in report.items()
        if value and name != "steps_by_mode"
    )
    return ", ".join(filter(None, parts))


def _interval(estimate: Estimate) -> str:
    if estimate.interval is None:
        return "none"
    return " to ".join(
        f"{end:.3f}" if 0.01 < end < 100 else f"{end:.0e}" for end in estimate.interval
    )


def _conclusion(label: str, estimates: Sequence[Estimate]) -> str:
    worst = min(estimates, key=lambda each: each.gain)
    figure = f"Worst figure: {worst.metric.name}, {worst.ratio:.3f} x stock"
    if worst.interval is None:
        return f"One round gives no interval, and so no verdict.\n{figure}"
    found = [f"{each.metric.name} is {each.verdict}" for each in estimates if each.differs]
    verdict = "; ".join(found) or "no measurable difference"
    lines = [f"{label.capitalize()} against stock: {verdict}.", f"{figure} ({_interval(worst)})"]
    if blind := [each.metric.name for each in estimates if each.could_hide(_LARGE_CHANGE)]:
        lines.insert(
            0,
            f"Too noisy to rule out a change of {_LARGE_CHANGE:.0%} in: {', '.join(blind)}. "
            "More rounds would narrow the intervals.",
        )
    return "\n".join(lines)
