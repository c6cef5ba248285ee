"""The comparison as Markdown, with its worst figure last."""

import shlex
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from . import stats
from .presets import GREEDY, Workload
from .results import BASELINE, Comparison, Measurement, Results, Round
from .stats import CONFIDENCE, DETAILS, METRICS, REQUESTS, Estimate

_LARGE_CHANGE = 0.1
_OVERVIEW = (REQUESTS, *METRICS, *DETAILS)


def render(results: Results) -> str:
    setup, comparisons = results.setup, results.comparisons()
    parts = ["\n".join(f"- {name}: {text}" for name, text in _facts(results) if text)]
    pair = comparisons and (len(setup.servers), len(setup.workloads)) == (2, 1)
    parts.append(_detail(comparisons[0]) if pair else _overview(results, comparisons))
    if not pair and (peers := [each for each in comparisons if each.baseline.peer]):
        parts.append(_over_peers(peers))
    if faults := results.faults():
        parts.append("\n".join(f"- FAILED: {fault.splitlines()[0]}" for fault in faults))
    if comparisons:
        parts.append(_conclusion(comparisons[0]) if pair else _worst(comparisons))
    return "\n\n".join(parts)


def brief(measurement: Measurement) -> str:
    figures = ((metric.column, metric.of(measurement)) for metric in _OVERVIEW)
    return ", ".join(f"{name} {_number(figure)}" for name, figure in figures if figure)


def _detail(comparison: Comparison) -> str:
    label, other, rounds = comparison.server.name, comparison.baseline.name, comparison.rounds
    columns = ["Metric", other, label, f"{label} / {other}", f"{CONFIDENCE:.0%} interval"]
    judged = {each.metric: (_interval(each), each.verdict) for each in stats.estimate(rounds)}
    rows = []
    for metric in (*METRICS, *DETAILS):
        first = stats.average(metric, [each.baseline for each in rounds])
        second = stats.average(metric, [each.candidate for each in rounds])
        if first and second:
            figures = f"{first:,.2f}", f"{second:,.2f}", f"{second / first:.3f}"
            rows.append((f"{metric.name} ({metric.unit})", *figures, *judged.get(metric, ("", ""))))
    alignment = ("left", "right", "right", "right", "right", "left")
    return tabulate(rows, [*columns, "Verdict"], "pipe", disable_numparse=True, colalign=alignment)


def _overview(results: Results, comparisons: Sequence[Comparison]) -> str:
    rows = []
    for workload in results.setup.workloads:
        for server in results.setup.servers:
            if not (measured := list(results.measured(workload, server.name).values())):
                continue
            cells = {m.column: _number(stats.average(m, measured)) for m in _OVERVIEW}
            for each in comparisons:
                if (each.workload, each.server, each.baseline.name) == (workload, server, BASELINE):
                    for found in stats.estimate(each.rounds):
                        cells[found.metric.column] += f" ({_ratio(found)})"
            cells["of greedy"] = _number(_share_of_greedy(results, workload, server.name))
            rows.append(_place(workload, "Server", server.name, len(measured)) | cells)
    if not rows:
        return "Nothing was measured."
    legend = f"In brackets, the ratio to stock; * where its {CONFIDENCE:.0%} interval excludes 1."
    return f"{_markdown(rows)}\n\nTimes are in ms. {legend}"


def _over_peers(comparisons: Sequence[Comparison]) -> str:
    return _markdown(
        [
            _place(each.workload, "Ours over", each.baseline.name, len(each.rounds))
            | dict.fromkeys((metric.column for metric in METRICS), "-")
            | {found.metric.column: _ratio(found) for found in stats.estimate(each.rounds)}
            for each in comparisons
        ]
    )


def _share_of_greedy(results: Results, workload: Workload, server: str) -> float | None:
    """In tokens a second, of the same load in its greedy form."""
    for other in results.setup.workloads if workload.form != GREEDY else ():
        if other == workload.but(form=GREEDY, name=other.name, only=other.only):
            greedy, own = (results.measured(each, server) for each in (other, workload))
            if rounds := [Round(greedy[seed], own[seed]) for seed in own if seed in greedy]:
                return stats.estimate(rounds)[0].ratio
    return None


def _place(workload: Workload, heading: str, server: str, rounds: int) -> dict[str, str]:
    return {"Workload": workload.name, heading: server, "Rounds": str(rounds)}


def _markdown(rows: Sequence[dict[str, str]]) -> str:
    """Without the columns that no row fills."""
    columns = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    cells = [[row[name] for name in columns] for row in rows]
    return tabulate(cells, columns, "pipe", disable_numparse=True)


def _ratio(estimate: Estimate) -> str:
    return f"{estimate.ratio:.2f}x{'*' if estimate.differs else ''}"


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
    yield (
        "Client" if setup.by_url else "Machine",
        f"{machine.get('cpu')}; GPU: {machine.get('gpu')}",
    )
    if setup.by_url:
        yield (
            "Servers",
            "".join(f"{s.name} at {s.url}, " for s in setup.servers) + "never restarted",
        )
    yield "Servers", "side by side, never restarted" if setup.side_by_side else ""
    yield "The servers differ in", ", ".join(results.differing_settings)
    for server in setup.servers:
        settings = [f"{name}={value}" for name, value in server.env.items()] + server.flags
        yield f"Settings of {server.name}", shlex.join(settings)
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


def _interval(estimate: Estimate) -> str:
    if estimate.interval is None:
        return "none"
    return " to ".join(
        f"{end:.3f}" if 0.01 < end < 100 else f"{end:.0e}" for end in estimate.interval
    )


def _worst(comparisons: Sequence[Comparison]) -> str:
    judged = [(each, found) for each in comparisons for found in stats.estimate(each.rounds)]
    ours = [(each, found) for each, found in judged if not each.server.stock] or judged
    place, worst = min(ours, key=lambda pair: (pair[1].verdict != "worse", pair[1].gain))
    where = f"{worst.metric.name} of {place.server.name} on {place.workload.name}"
    return f"Worst figure: {where}, {worst.ratio:.3f} x {place.baseline.name} ({worst.verdict})"


def _conclusion(comparison: Comparison) -> str:
    label, estimates = comparison.server.name, stats.estimate(comparison.rounds)
    worst = min(estimates, key=lambda each: each.gain)
    other = comparison.baseline.name
    figure = f"Worst figure: {worst.metric.name}, {worst.ratio:.3f} x {other}"
    if worst.interval is None:
        return f"One round gives no interval, and so no verdict.\n{figure}"
    found = [f"{each.metric.name} is {each.verdict}" for each in estimates if each.differs]
    verdict = "; ".join(found) or "no measurable difference"
    lines = [f"{label.capitalize()} against {other}: {verdict}.", f"{figure} ({_interval(worst)})"]
    if blind := [each.metric.name for each in estimates if each.could_hide(_LARGE_CHANGE)]:
        lines.insert(
            0,
            f"Too noisy to rule out a change of {_LARGE_CHANGE:.0%} in: {', '.join(blind)}. "
            "More rounds would narrow the intervals.",
        )
    return "\n".join(lines)
