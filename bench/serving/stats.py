"""Paired ratios with Student's t interval on their logarithms."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .results import BASELINE, Measurement, Results, Round

CONFIDENCE = 0.95
_LARGEST_EXPONENT = 700  # math.exp overflows soon after


@dataclass(frozen=True)
class Metric:
    field: str
    name: str
    higher_is_better: bool = False

    def of(self, measurement: Measurement) -> float | None:
        return getattr(measurement, self.field, None) or measurement.generator.get(self.field)


METRICS = (
    Metric("output_throughput", "tokens/s", higher_is_better=True),
    Metric("mean_ttft_ms", "mean TTFT"),
    Metric("mean_e2e_latency_ms", "mean end"),
)
REQUESTS = Metric("request_throughput", "req/s")
LONGEST_GAP = Metric("longest_gap_ms", "longest gap")
# These get no interval and no verdict. A server that stalls every stream to prefill has a short
# median gap, and a few requests decide the tails.
DETAILS = (
    Metric("p99_ttft_ms", "p99 TTFT"),
    Metric("median_itl_ms", "median ITL"),
    Metric("p99_itl_ms", "p99 ITL"),
    Metric("median_gap_ms", "median gap"),
    Metric("p99_gap_ms", "p99 gap"),
    LONGEST_GAP,
    Metric("prefilled_over_distinct", "prefilled"),
    Metric("gpu_busy", "GPU busy"),
)


@dataclass(frozen=True)
class Estimate:
    """The candidate over the baseline."""

    metric: Metric
    ratios: list[float]
    interval: tuple[float, float] | None

    @property
    def ratio(self) -> float:
        return statistics.geometric_mean(self.ratios)

    @property
    def gain(self) -> float:
        """Over 1 where the candidate did better, whichever way the metric points."""
        return self.ratio if self.metric.higher_is_better else 1 / self.ratio

    @property
    def differs(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 1 <= self.interval[1]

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
        baseline = [metric.of(round_.baseline) or 0 for round_ in rounds]
        candidate = [metric.of(round_.candidate) or 0 for round_ in rounds]
        if not all(baseline + candidate):  # not streamed, or in a file of version 1
            continue
        ratios = [ours / stock for stock, ours in zip(baseline, candidate, strict=True)]
        estimates.append(Estimate(metric, ratios, _interval(ratios)))
    return estimates


def no_loss(results: Results) -> bool:
    """Ours is measurably worse on no metric; a control finds no difference at all."""
    setup = results.setup
    ours = [each for each in results.comparisons() if each.baseline.name == BASELINE]
    ours = [each for each in ours if each.server is setup.servers[1]]
    estimates = [found for each in ours for found in estimate(each.rounds)]
    return bool(estimates) and not any(
        each.interval is None or (each.differs and (setup.control or each.gain < 1))
        for each in estimates
    )


def average(metric: Metric, measurements: Sequence[Measurement]) -> float | None:
    """Over rounds. None if a round lacks the figure."""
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
