"""The intervals, judged by SciPy's paired t test and by simulation, and the verdicts."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from bench.serving import plot, results_file, stats, table
from bench.serving.results import Round, Row
from tests.bench.test_serving_results import MEASUREMENT, example, show

STOCK = np.array([[100, 20, 5], [150, 14, 3], [70, 31, 8], [120, 17, 4]], dtype=float)
JITTER = np.array([[1.01], [0.99], [1.005], [0.995]])


def rounds_of(baseline, candidate):
    """Each argument has a row for a round and a column for a metric."""

    def measured(row):
        speed, first, end = row.tolist()
        figures = {"output_throughput": speed, "mean_ttft_ms": first}
        return MEASUREMENT.model_copy(update=figures | {"generator": {"mean_e2e_latency_ms": end}})

    return [
        Round(baseline=measured(a), candidate=measured(b))
        for a, b in zip(baseline, candidate, strict=True)
    ]


def results_of(pairs, control=False):
    found = example(control=control)
    second = found.setup.servers[1].name = "stock again" if control else "ours"
    found.rows = [
        Row(seed=seed, workload="cpu", server=server, measurement=measurement)
        for seed, each in enumerate(pairs)
        for server, measurement in (("stock", each.baseline), (second, each.candidate))
    ]
    return found


@pytest.mark.parametrize("count", [2, 3, 10])
def test_the_interval_is_the_paired_t_tests_on_logarithms(count):
    stock, ours = np.random.default_rng(count).lognormal(3, 0.2, (2, count, 3))
    for column, estimate in enumerate(stats.estimate(rounds_of(stock, ours))):
        logs = np.log(ours[:, column]), np.log(stock[:, column])
        expected = np.exp(ttest_rel(*logs).confidence_interval(1 - 0.05 / 3))
        assert estimate.interval == pytest.approx(tuple(expected), rel=1e-9)
        assert estimate.ratio == pytest.approx(np.exp(np.mean(logs[0] - logs[1])), rel=1e-12)


def test_equal_servers_raise_an_alarm_on_any_metric_once_in_twenty_runs():
    random, runs, alarms = np.random.default_rng(0), 2000, 0
    for _ in range(runs):
        drift = random.lognormal(3, 0.5, (4, 3))
        stock, again = drift * random.lognormal(0, 0.05, (2, 4, 3))
        alarms += any(each.differs for each in stats.estimate(rounds_of(stock, again)))
    assert 0.035 < alarms / runs < 0.065  # three standard errors; uncorrected tests give 0.14


@pytest.mark.parametrize(
    ("factors", "verdicts"),
    [
        ([1.1, 0.9, 1.0], ["better", "better", "no measurable difference"]),
        ([0.9, 1.0, 1.1], ["worse", "no measurable difference", "worse"]),
    ],
)
def test_pairing_finds_a_small_change_under_a_large_drift(factors, verdicts):
    estimates = stats.estimate(rounds_of(STOCK, STOCK * JITTER * factors))
    assert [each.verdict for each in estimates] == verdicts


@pytest.mark.parametrize(
    ("control", "count", "factors", "code", "worst", "verdict"),
    [
        (False, 4, [1.1, 1, 0.9], 0, "mean TTFT, ours / stock, 1.000", "no measurable difference"),
        (False, 4, [1.1, 1, 1.2], 1, "mean end, ours / stock, 1.200", "worse"),
        (True, 4, [1, 1.001, 1], 0, "mean TTFT, stock again / stock", "no measurable difference"),
        (True, 4, [1.1, 1.001, 1], 1, "mean TTFT", "no measurable difference"),
        (False, 1, [2, 0.9, 0.5], 1, "mean TTFT, ours / stock, 0.909", "needs 2 rounds"),
    ],
)
def test_check(tmp_path, capsys, control, count, factors, code, worst, verdict):
    found = results_of(rounds_of(STOCK, STOCK * JITTER * factors)[:count], control)
    results_file.write(tmp_path / "r.json", found)
    exit_code, out, _ = show(capsys, tmp_path / "r.json", "--check")
    assert exit_code == code
    assert out.splitlines()[-1].startswith(f"Worst figure: cpu, {worst}")
    assert out.endswith(f"{verdict}\n")


def test_identical_rounds_are_no_difference():
    estimates = stats.estimate(rounds_of(STOCK, STOCK))
    assert [each.verdict for each in estimates] == ["no measurable difference"] * 3


def test_the_plot_shows_every_round_and_interval():
    found = results_of(rounds_of(STOCK, STOCK * JITTER * [1.1, 1, 1.3]))
    estimates = stats.estimate(found.comparisons()[0].rounds)
    (axes,) = plot.draw(found).axes
    drawn = [(round(line.get_ydata()[0]), list(line.get_xdata())) for line in axes.lines]
    for row, each in enumerate(estimates):
        assert (row, each.ratios) in drawn
        assert (row, list(each.interval)) in drawn
        assert axes.get_yticklabels()[row].get_text().startswith(each.metric.name)


def test_check_judges_every_workload_and_not_the_median_gap():
    found = results_of(rounds_of(STOCK, STOCK * JITTER * [1.1, 1, 0.9]))
    for row in found.rows[1::2]:
        row.measurement.median_itl_ms *= 3
    assert stats.no_loss(found)
    slower = results_of(rounds_of(STOCK, STOCK * JITTER * [1.1, 1.1, 0.9]))
    found.setup.workloads.append(found.setup.workloads[0].but(name="other"))
    found.rows += [row.model_copy(update={"workload": "other"}) for row in slower.rows]
    assert not stats.no_loss(found)
    assert "Worst figure: other, mean TTFT, ours / stock, 1.100" in table.render(found)
