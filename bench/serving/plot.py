"""A panel a comparison, and a row a metric: every round's ratio, their mean and its interval."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from .results import Comparison, Results
from .stats import CONFIDENCE, estimate

_COLOURS = {"better": "#0072b2", "worse": "#d55e00"}
_NEUTRAL = "#333333"


def draw(results: Results) -> Figure:
    comparisons = results.comparisons()
    figure = Figure(figsize=(9, 0.6 + 3 * len(comparisons)), dpi=130, layout="constrained")
    for (axes,), each in zip(
        figure.subplots(len(comparisons), squeeze=False), comparisons, strict=True
    ):
        _panel(axes, each)
    model = Path(comparisons[0].rounds[-1].candidate.model).name
    gpu = "" if results.setup.by_url else f"; GPU: {results.machine.get('gpu')}"
    figure.suptitle(model + gpu, parse_math=False)
    return figure


def _panel(axes: Axes, comparison: Comparison) -> None:
    label = f"{comparison.server.name} / {comparison.baseline.name}"
    estimates = estimate(comparison.rounds)
    axes.set_title(f"{comparison.workload.name}; rounds: {len(comparison.rounds)}")
    axes.axvline(1, color="#999999", linewidth=1)
    for row, each in enumerate(estimates):
        colour = _COLOURS.get(each.verdict, _NEUTRAL)
        below = [row + 0.22] * len(each.ratios)
        axes.plot(each.ratios, below, "o", color="#888888", markersize=4, alpha=0.7)
        if each.interval:
            axes.plot(each.interval, [row, row], "|-", color=colour, linewidth=2, markersize=10)
        axes.plot(each.ratio, row, "D", color=colour)
        axes.annotate(
            f"{each.ratio:.3f}\n{each.verdict}",
            (1.02, row),
            xycoords=("axes fraction", "data"),
            va="center",
            color=colour,
        )
    names = [
        f"{each.metric.name}\n({'higher' if each.metric.higher_is_better else 'lower'} is better)"
        for each in estimates
    ]
    axes.set_yticks(range(len(estimates)), names)
    axes.set_ylim(len(estimates) - 0.4, -0.5)
    _scale(axes, [ratio for each in estimates for ratio in each.ratios])
    axes.set_xlabel(f"{label}: single rounds, their mean and its {CONFIDENCE:.0%} interval")
    axes.spines[["top", "right"]].set_visible(False)


def _scale(axes: Axes, ratios: list[float]) -> None:
    """Logarithmic. An interval from few rounds can be vast; it then runs off the edge."""
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    low, high = axes.set_xlim(max(low, min(1, *ratios) / 2), min(high, max(1, *ratios) * 2))
    narrow = high / low < 5  # a log axis would have hardly a tick but 1
    ticks = MaxNLocator(7, steps=[1, 2, 5, 10]) if narrow else LogLocator(subs=(1, 2, 5))
    axes.xaxis.set_major_locator(ticks)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
