"""The intervals, judged by SciPy's paired t test and by simulation, and the verdicts."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from bench.serving import plot, results_file, rounds, stats, table, targets
from bench.serving.presets import PRESETS
from bench.serving.results import Contender, Round, Row
from tests.bench.test_serving_results import MEASUREMENT, example, row_of, show

FIELDS = [metric.field for metric in stats.METRICS]
STOCK = np.array([[100, 20, 5], [150, 14, 3], [70, 31, 8], [120, 17, 4]], dtype=float)
JITTER = np.array([[1.01], [0.99], [1.005], [0.995]])


def rounds_of(baseline, candidate):
    """Each argument has a row for a round and a column for a metric."""

    def measured(row):
        return MEASUREMENT.model_copy(update=dict(zip(FIELDS, row.tolist(), strict=True)))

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
    ("control", "count", "factors", "code", "verdict", "worst"),
    [
        (False, 4, [1.1, 1, 0.9], 0, "Output throughput is better; Median", "Mean TTFT, 1.000"),
        (False, 4, [1.1, 1, 1.2], 1, "latency is worse.", "Median inter-token latency, 1.200"),
        (True, 4, [1, 1.001, 1], 0, "Stock again against stock: no measurable", "Mean TTFT"),
        (True, 4, [1.1, 1.001, 1], 1, "Output throughput is better.", "Mean TTFT"),
        (False, 1, [2, 0.9, 0.5], 1, "no verdict", "Mean TTFT, 0.909"),
    ],
)
def test_check(tmp_path, capsys, control, count, factors, code, verdict, worst):
    found = results_of(rounds_of(STOCK, STOCK * JITTER * factors)[:count], control)
    results_file.write(tmp_path / "r.json", found)
    exit_code, out, _ = show(capsys, tmp_path / "r.json", "--check")
    assert exit_code == code
    assert verdict in out.splitlines()[-2]
    assert out.splitlines()[-1].startswith(f"Worst figure: {worst}")


def test_identical_rounds_are_no_difference():
    found = results_of(rounds_of(STOCK, STOCK))
    text = table.render(found)
    assert "Ours against stock: no measurable difference." in text
    assert "Too noisy" not in text


def test_no_difference_in_wild_rounds_comes_with_a_warning():
    found = results_of(rounds_of(STOCK, STOCK * JITTER ** [30, 1, 1]))
    text = table.render(found)
    assert "Too noisy to rule out a change of 10% in: Output throughput. " in text


def test_the_plot_shows_every_round_and_interval():
    found = results_of(rounds_of(STOCK, STOCK * JITTER * [1.1, 1, 1.3]))
    estimates = stats.estimate(found.comparisons()[0].rounds)
    (axes,) = plot.draw(found).axes
    drawn = [(round(line.get_ydata()[0]), list(line.get_xdata())) for line in axes.lines]
    for row, each in enumerate(estimates):
        assert (row, each.ratios) in drawn
        assert (row, list(each.interval)) in drawn
        assert axes.get_yticklabels()[row].get_text().startswith(each.metric.name)


def full_size(changes, shape="qwen2.5-vl-7b", sglang="1.0.1", **settings):
    """Two rounds that meet every target but for `changes`: {(server, preset): figures}."""
    names = ("image-720p", "short", "chat", "single", "text", "video")
    found = example(workloads=[PRESETS[name].but(**settings) for name in names])
    found.shape = shape
    found.setup.servers += [
        Contender(name="tuned", stock=True),
        Contender(name="mixed", stock=False, env={"SGLANG_MM_RESIDENT_MIXED": "1"}),
    ]
    speeds = {"stock": 1, "tuned": 1.1, "ours": 3, "mixed": 3.1}
    for seed, workload, server in rounds.remaining(found, 2):
        speed = speeds[server.name]
        figures = {"output_throughput": 100 * speed, "mean_ttft_ms": 100 / speed, "sglang": sglang}
        figures |= {"image_tokens": 10**5, "generator": {"longest_gap_ms": 50}}
        figures |= changes.get((server.name, workload.name), {})
        found.rows.append(row_of(server, workload, seed, **figures))
    return found


@pytest.mark.parametrize(
    ("changes", "worst"),
    [
        ({}, None),
        ({("ours", "short"): {"output_throughput": 139}}, "short, Output throughput, ours / stock"),
        ({("ours", "chat"): {"mean_ttft_ms": 41}}, "chat, Mean TTFT, ours / stock: 0.41"),
        ({("ours", "video"): {"mean_ttft_ms": 61}}, "video, Mean TTFT"),
        ({("ours", "text"): {"output_throughput": 96}}, "text, Output throughput"),
        ({("tuned", "single"): {"mean_ttft_ms": 30}}, "single, Mean TTFT, ours / tuned"),
        ({("mixed", "image-720p"): {"output_throughput": 290}}, "mixed / ours"),
        ({("mixed", "image-720p"): {"generator": {"longest_gap_ms": 61}}}, "Longest gap"),
    ],
)
def test_check_holds_each_target(tmp_path, capsys, monkeypatch, changes, worst):
    monkeypatch.setattr(plot, "_panel", lambda *_: None)  # eighteen take seconds
    monkeypatch.setattr(plot.Figure, "savefig", lambda *_: None)
    results_file.write(tmp_path / "r.json", full_size(changes))
    code, out, _ = show(capsys, tmp_path / "r.json", "--check")
    assert code == out.count("MISSED") == bool(worst)
    assert (worst or "met)") in out.splitlines()[-1]


def test_a_target_holds_only_where_it_was_set():
    def limits(**options):
        found = targets.targets(full_size({}, **options))
        return [each.limit for each in found if each.name.endswith("throughput, ours / stock")]

    assert limits() == [1.2, 1.4, 0.97]
    assert limits(shape="qwen3-vl-8b") == [1.05, 1.15, 0.97]
    assert limits(sglang="0.5.23", prompts=9) == [1.07, 0.97, 0.97]
    assert limits(shape=None) == limits(size=(64, 64)) == []
