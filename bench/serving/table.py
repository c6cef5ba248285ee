"""The comparison as Markdown, with its worst figure last."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import product

from tabulate import tabulate

from . import stats
from .presets import GREEDY, Workload
from .results import Comparison, Measurement, Results, Round
from .stats import CONFIDENCE, DETAILS, METRICS, REQUESTS, Estimate

_FIGURES = (REQUESTS, *METRICS, *DETAILS)


def render(results: Results) -> str:
    judged = [
        (each, found) for each in results.comparisons() for found in stats.estimate(each.rounds)
    ]
    parts = [
        "\n".join(f"- {name}: {text}" for name, text in _facts(results) if text),
        _markdown([*_figures(results)]),
        _markdown([_ratio(*pair) for pair in judged]),
        "\n".join(f"- FAILED: {fault.splitlines()[0]}" for fault in results.faults()),
    ]
    if ours := [pair for pair in judged if not pair[0].server.stock] or judged:
        worst = min(ours, key=lambda pair: (pair[1].verdict != "worse", pair[1].gain))
        parts.append(f"Worst figure: {', '.join(_ratio(*worst).values())}")
    return "\n\n".join(filter(None, parts))


def brief(measurement: Measurement) -> str:
    figures = ((metric.name, metric.of(measurement)) for metric in _FIGURES)
    return ", ".join(f"{name} {_number(figure)}" for name, figure in figures if figure)


def _figures(results: Results) -> Iterator[dict[str, str]]:
    for workload, server in product(results.setup.workloads, results.setup.servers):
        if measured := [*results.measured(workload, server.name).values()]:
            row = {"Workload": workload.name, "Server": server.name, "Rounds": str(len(measured))}
            row |= {metric.name: _number(stats.average(metric, measured)) for metric in _FIGURES}
            yield row | {"of greedy": _number(_share_of_greedy(results, workload, server.name))}


def _ratio(comparison: Comparison, estimate: Estimate) -> dict[str, str]:
    ends = (f"{end:.3f}" if 0.01 < end < 100 else f"{end:.0e}" for end in estimate.interval or ())
    return {
        "Workload": comparison.workload.name,
        "Figure": estimate.metric.name,
        "Servers": f"{comparison.server.name} / {comparison.baseline.name}",
        "Ratio": f"{estimate.ratio:.3f}",
        f"{CONFIDENCE:.0%} interval": " to ".join(ends) or "-",
        "Verdict": estimate.verdict,
    }


def _share_of_greedy(results: Results, workload: Workload, server: str) -> float | None:
    """In tokens a second, of the same load in its greedy form."""
    for other in results.setup.workloads if workload.form != GREEDY else ():
        if other == workload.but(form=GREEDY, name=other.name, only=other.only):
            greedy, own = (results.measured(each, server) for each in (other, workload))
            if rounds := [Round(greedy[seed], own[seed]) for seed in own if seed in greedy]:
                return stats.estimate(rounds)[0].ratio
    return None


def _markdown(rows: Sequence[dict[str, str]]) -> str:
    """Without the columns that no row fills."""
    filled = {name for row in rows for name in row if row[name] != "-"}
    cells = [{name: row[name] for name in row if name in filled} for row in rows]
    return tabulate(cells, "keys", "pipe", disable_numparse=True)


def _number(figure: float | None) -> str:
    if figure is None:
        return "-"
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.2f}"


def _facts(results: Results) -> Iterator[tuple[str, str]]:
    setup, machine = results.setup, results.machine
    measured = [(row, row.measurement) for row in results.rows if row.measurement]
    model = next((each.model for _, each in measured if each.sglang), str(setup.model))
    yield "Model", shlex.join([model, *setup.server_flags])
    for workload in setup.workloads:
        runs = [each for row, each in measured if row.workload == workload.name]
        yield "Workload", _workload(workload, runs[-1]) if runs else ""
    versions = " and ".join(sorted({each.sglang for _, each in measured} - {""}))
    yield "Rounds", versions and f"{len({row.seed for row, _ in measured})}, on SGLang {versions}"
    yield "Times", "in ms"
    yield "This machine", f"{machine.get('cpu')}; GPU: {machine.get('gpu')}"
    yield "Servers", "never restarted" * setup.kept_up
    yield "The servers differ in", ", ".join(results.differing_settings)
    for server in setup.servers:
        settings = [f"{name}={value}" for name, value in server.env.items()] + server.flags
        yield f"Settings of {server.name}", server.url or shlex.join(settings)
        reports = [each.mm_resident for row, each in measured if row.server == server.name]
        yield f"Counters of {server.name}", _counters(reports[-1] or {}) if reports else ""


def _workload(workload: Workload, last: Measurement) -> str:
    totals = (last.input_tokens, last.image_tokens, last.output_tokens)
    tokens_in, of_media, tokens_out = (round(count / workload.requests) for count in totals)
    text = f"{workload.name}, {workload.prompts} "
    counts = {"turns": workload.turns, "questions": workload.questions, "samples": workload.samples}
    text += "chats" if workload.turns > 1 else "prompts"
    text += "".join(f" of {count} {name}" for name, count in counts.items() if count > 1)
    if rate := last.generator.get("arrival_rate"):
        text += f" arriving at {rate:.2f} a second"
    if workload.concurrency:
        text += f" at concurrency {workload.concurrency}"
    media = f" ({of_media} for the media)" if of_media else ""
    text += f", on average {tokens_in} tokens in{media} and {tokens_out} out"
    text += f", in the {workload.form} form" * (workload.form != GREEDY)
    text += ", not streamed" * (not workload.stream)
    return text + (f", images from {workload.image_dir}" if workload.image_dir else "")


def _counters(report: dict[str, object], prefix: str = "") -> str:
    """Those that are set. They show which of our code ran."""
    parts = (
        _counters(value, f"{prefix}{name}.")
        if isinstance(value, dict)
        else f"{prefix}{name}={value}"
        for name, value in report.items()
        if value and name not in ("steps_by_mode", "switches")
    )
    return ", ".join(filter(None, parts))
