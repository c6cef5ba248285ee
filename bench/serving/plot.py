"""A panel a comparison, and a row a metric: every round's ratio, their mean and its interval."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .results import Comparison, Results
from .stats import CONFIDENCE, estimate

_COLOURS = {"better": "#0072b2", "worse": "#d55e00"}
_NEUTRAL = "#333333"


def draw(results: Results) -> Figure:
    comparisons = results.comparisons()
    figure = Figure(figsize=(9, 0.6 + 3 * len(comparisons)), dpi=130, layout="constrained")
    for number, each in enumerate(comparisons, start=1):
        _panel(figure.add_subplot(len(comparisons), 1, number), each)
    model = Path(comparisons[0].rounds[-1].candidate.model).name
    gpu = "" if results.setup.by_url else f"; GPU: {results.machine.get('gpu')}"
    figure.suptitle(model + gpu, parse_math=False)
    return figure


def _panel(axes: Axes, comparison: Comparison) -> None:
    estimates = estimate(comparison.rounds)
    for row, each in enumerate(estimates):
        colour = _COLOURS.get(each.verdict, _NEUTRAL)
        axes.plot(each.ratios, [row + 0.22] * len(each.ratios), "o", color="#888888", alpha=0.7)
        axes.plot(each.ratio, row, "D", color=colour)
        if each.interval:
            axes.plot(each.interval, [row, row], "|-", color=colour, linewidth=2, markersize=10)
    axes.axvline(1, color="#999999", linewidth=1)
    names = [f"{each.metric.name}: {each.ratio:.3f}\n{each.verdict}" for each in estimates]
    axes.set_yticks(range(len(estimates)), names)
    # An interval from few rounds can be vast. It then runs off the edge.
    ratios = [1, *(ratio for each in estimates for ratio in each.ratios)]
    axes.set(xlim=(min(ratios) / 1.25, max(ratios) * 1.25), ylim=(len(estimates) - 0.4, -0.5))
    label = f"{comparison.server.name} / {comparison.baseline.name}"
    axes.set_xlabel(f"{label}: single rounds, their mean and its {CONFIDENCE:.0%} interval")
    axes.set_title(comparison.workload.name)
