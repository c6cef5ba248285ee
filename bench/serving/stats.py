"""Paired ratios with Student's t interval on their logarithms."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .results import Measurement, Round

CONFIDENCE = 0.95
_LARGEST_EXPONENT = 700  # math.exp overflows soon after


@dataclass(frozen=True)
class Metric:
    field: str
    name: str
    unit: str
    higher_is_better: bool = False

    def of(self, measurement: Measurement) -> float | None:
        return getattr(measurement, self.field, None) or measurement.generator.get(self.field)


METRICS = (
    Metric("output_throughput", "Output throughput", "tokens/s", higher_is_better=True),
    Metric("mean_ttft_ms", "Mean TTFT", "ms"),
    Metric("median_itl_ms", "Median inter-token latency", "ms"),
)
# A few requests decide these, so they get no interval and no verdict.
TAILS = (
    Metric("p99_ttft_ms", "p99 TTFT", "ms"),
    Metric("p99_itl_ms", "p99 gap between tokens", "ms"),
    Metric("longest_gap_ms", "Longest gap between tokens", "ms"),
)
THROUGHPUT, MEAN_TTFT, _ = METRICS
LONGEST_GAP = TAILS[-1]
REQUESTS = Metric("request_throughput", "Requests", "per s", higher_is_better=True)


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


def average(metric: Metric, measurements: Sequence[Measurement]) -> float | None:
    """Over rounds. None if a round lacks the figure, as those of version 1 files may."""
    figures = [figure for each in measurements if (figure := metric.of(each))]
    if not figures or len(figures) < len(measurements):
        return None
    return max(figures) if metric is LONGEST_GAP else statistics.geometric_mean(figures)


def _interval(ratios: list[float]) -> tuple[float, float] | None:
    if len(ratios) < 2:
        return None
    from scipy.special import stdtrit  # Slow to import, and --help needs none of it.

    # Bonferroni: the metrics share the risk, so all their intervals hold at once.
    risk = (1 - CONFIDENCE) / len(METRICS)
    logs = [math.log(ratio) for ratio in ratios]
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    centre, margin = statistics.fmean(logs), stdtrit(len(logs) - 1, 1 - risk / 2) * error
    return math.exp(centre - margin), math.exp(min(centre + margin, _LARGEST_EXPONENT))
