"""Paired ratios with Student's t interval on their logarithms."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .results import Round

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Metric:
    field: str
    name: str
    unit: str
    higher_is_better: bool


METRICS = (
    Metric("output_throughput", "Output throughput", "tokens/s", higher_is_better=True),
    Metric("mean_ttft_ms", "Mean TTFT", "ms", higher_is_better=False),
    Metric("median_itl_ms", "Median inter-token latency", "ms", higher_is_better=False),
)


@dataclass(frozen=True)
class Estimate:
    """The candidate over the baseline. All averages are geometric."""

    metric: Metric
    baseline: float
    candidate: float
    ratios: list[float]
    interval: tuple[float, float] | None

    @property
    def ratio(self) -> float:
        return self.candidate / self.baseline

    @property
    def gain(self) -> float:
        """Over 1 where the candidate did better, whichever way the metric points."""
        return self.ratio if self.metric.higher_is_better else 1 / self.ratio

    @property
    def differs(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 1 <= self.interval[1]

    def could_hide(self, change: float) -> bool:
        """Whether "no measurable difference" leaves room for so large a change."""
        if self.interval is None or self.differs:
            return False
        return self.interval[0] < 1 - change or self.interval[1] > 1 + change

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return "needs 2 rounds"
        if not self.differs:
            return "no measurable difference"
        return "better" if self.gain > 1 else "worse"


def estimate(rounds: Sequence[Round]) -> list[Estimate]:
    estimates = []
    for metric in METRICS:
        baseline = [getattr(round_.baseline, metric.field) for round_ in rounds]
        candidate = [getattr(round_.candidate, metric.field) for round_ in rounds]
        ratios = [ours / stock for stock, ours in zip(baseline, candidate, strict=True)]
        means = statistics.geometric_mean(baseline), statistics.geometric_mean(candidate)
        estimates.append(Estimate(metric, *means, ratios, _interval(ratios)))
    return estimates


def _interval(ratios: list[float]) -> tuple[float, float] | None:
    if len(ratios) < 2:
        return None
    from scipy.special import stdtrit  # Slow to import, and --help needs none of it.

    # Bonferroni: the metrics share the risk, so all their intervals hold at once.
    risk = (1 - CONFIDENCE) / len(METRICS)
    logs = [math.log(ratio) for ratio in ratios]
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    centre, margin = statistics.fmean(logs), stdtrit(len(logs) - 1, 1 - risk / 2) * error
    return math.exp(centre - margin), math.exp(centre + margin)
