"""`python -m bench.kernels`: its contenders, its targets, its tuning and its command line."""

import json
import math

import pytest
import torch

from bench.kernels import __main__ as command
from bench.kernels import moe, moe_contenders, moe_routed, mrope, timing
from bench.kernels.mrope_contenders import OURS, QWEN3, SGLANG, SHAPES, TORCH, Inputs
from bench.kernels.report import Report
from bench.targets import Target
from sglang_mm_resident.kernels import _backend
from sglang_mm_resident.kernels._silu_fp8.launch import Settings
from tests.kernels import aot

FUSED = QWEN3.fusions[-1]


def timed(microseconds):
    return {name: timing.Timing(each, each, each) for name, each in microseconds.items()}


def missed(targets):
    return [target.name for target in targets if not target.met]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_the_contenders_compute_the_same_thing(shape, device):
    inputs = Inputs(shape, 2, device.type, torch.float32)
    calls, original = inputs.contenders(), (inputs.q.clone(), inputs.k.clone())
    expected = calls[TORCH]()
    for name in (OURS, SGLANG):
        calls[name]()
        torch.testing.assert_close((inputs.q, inputs.k), expected, rtol=0, atol=1e-6)
        inputs.q.copy_(original[0])
        inputs.k.copy_(original[1])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_the_fused_contenders_compute_the_same_thing(shape):
    results = []
    for side in (OURS, SGLANG):
        torch.manual_seed(0)
        inputs = Inputs(shape, 5, "cuda", torch.float16)
        inputs.contenders()[side + shape.fusions[-1]]()
        results.append((inputs.qkv, inputs.keys, inputs.values))
    # SGLang rounds the norm, both products and their sum. Values are under 8, in steps of 2**-8.
    torch.testing.assert_close(*results, rtol=0, atol=3 * 2**-8)


@pytest.mark.parametrize(
    ("tokens", "change", "miss"),
    [
        (1, {}, None),
        (1, {OURS: 1.01}, "1 tokens, time"),
        (8192, {OURS: 1.01}, "8192 tokens, time"),
        (32, {OURS + FUSED: 1.21}, "32 tokens, + norm + KV write"),
        (8192, {OURS + FUSED: 1.9}, None),
        (None, {OURS: 0.91}, "geometric mean"),
    ],
)
def test_each_mrope_target_can_be_missed(tokens, change, miss):
    good = {OURS: 0.8, SGLANG: 1, OURS + FUSED: 1.2, SGLANG + FUSED: 2}
    times = {
        (QWEN3, n): timed(good | change if tokens in (n, None) else good) for n in mrope.TOKENS
    }
    assert [miss in name for name in missed(mrope.gpu_targets(times))] == [True] * bool(miss)


@pytest.mark.parametrize(
    ("change", "miss"),
    [
        ({}, None),
        ({OURS: 106, moe.SGLANG_CUDA: 990}, "ours / SGLang's fastest"),
        ({moe.SGLANG_CUDA_TOLD: 92}, "told the mean / SGLang's fastest"),
        ({moe.SGLANG_CUDA: 899}, "speed-up"),
    ],
)
def test_each_moe_target_can_be_missed(change, miss):
    good = {OURS: 100, moe.SGLANG: 98, moe.SGLANG_CUDA: 900, moe.SGLANG_CUDA_TOLD: 98}
    good[moe.OURS_TOLD] = 95
    targets = moe.targets(moe.WIDE, 32, moe.SKEWED, timed(good | change))
    assert [miss in name for name in missed(targets)] == [True] * bool(miss)


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the GPU's clock, with a function of each launch."""

    def use(cost):
        def on_gpu(calls):
            return timed({name: cost(*aot.capture(call)) for name, call in calls.items()})

        monkeypatch.setattr(timing, "on_gpu", on_gpu)

    return use


def test_mrope_tuning_keeps_the_fastest_setting_for_each_split_and_fusion(clock):
    clock(lambda launch: 1 + abs(math.log2(launch.kwargs["num_warps"] / 2)))
    table = mrope.tune("meta", [QWEN3])["mrope"]
    assert len(table) == 4 * 3
    assert "heads=4/1 size=128 rotary=128 neox 16-bit norm kv" in table
    assert all(settings == {"warps": 2} for settings in table.values())


def test_moe_tuning_keeps_the_fastest_settings(clock):
    clock(lambda launch: launch.programs * (1 + abs(launch.kwargs["STAGES"] - 2)))
    assert moe.best_settings(moe.WIDE, "meta") == Settings(1, 2, 4, 8)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(value, *arguments):
        targets = [Target("speed-up", value, 2, at_least=True), Target("time", 0.1, 1)]
        report = Report({"A table": [{"kernel": "ours", "median us": 1.25}]}, targets)
        monkeypatch.setattr(mrope, "measure", lambda: report)
        monkeypatch.setattr(_backend, "INTERPRETING", False)
        return command.main(["--suite", "mrope", *arguments]), capsys.readouterr().out

    return run


@pytest.mark.parametrize(("value", "status", "verdict"), [(2.0, 0, "met"), (1.9, 1, "MISSED")])
def test_check_prints_the_worst_figure_last(run, value, status, verdict):
    got, output = run(value, "--check")
    assert got == status
    assert "1.25" in output
    assert output.splitlines()[-1] == f"worst: speed-up: {value:.3g} (at least 2: {verdict})"


def test_json_is_all_that_reaches_standard_output(run):
    status, output = run(1.9, "--json", "--check")
    document = json.loads(output)
    assert (status, document["version"]) == (1, 1)
    assert document["suites"]["mrope"]["tables"]["A table"][0]["median us"] == 1.25


def test_a_check_with_nothing_to_judge_does_not_pass(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(_backend, "INTERPRETING", False)
    with pytest.raises(SystemExit, match="2"):
        command.main(["--suite", "moe", "--check"])
    assert "targets only on a GPU" in capsys.readouterr().err


def test_tuning_without_a_gpu_is_refused(run, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        run(2, "--tune", str(tmp_path / "table.json"))
    assert "needs a GPU" in capsys.readouterr().err


def test_the_twin_is_timed_beside_stock_at_each_size(monkeypatch):
    monkeypatch.setattr(_backend, "INTERPRETING", False)
    report = Report()
    mrope.time_twin(report, tokens_in_all=1024)
    (rows,) = report.tables.values()
    assert [row["tokens"] for row in rows] == [32, 512] * len(SHAPES)
    assert [t.value for t in report.targets] == [r["SGLang ms"] / r["ours ms"] for r in rows]


@pytest.mark.gpu
def test_every_contender_is_timed_under_graph_replay():
    report = Report()
    mrope.time_on_gpu(report, [32])
    moe.time_on_gpu(report, [moe_contenders.Shape("small", 4, 128, 512)], [(4, moe.SKEWED)])
    moe_routed.time_on_gpu(report, [moe_routed.Experts("small", 8, 2, 256, by_expert=True)])
    rows = [row for table in report.tables.values() for row in table]
    assert {moe.SGLANG_CUDA, OURS, SGLANG, TORCH} <= {row["kernel"] for row in rows}
    assert all(0 < row["p20 us"] <= row["median us"] <= row["p80 us"] for row in rows)
