"""`python -m bench.kernels`: its contenders, its targets, its tuning and its command line."""

import json
import math

import pytest
import torch

from bench.kernels import __main__ as command
from bench.kernels import moe, mrope, timing
from bench.kernels.report import Report
from sglang_mm_resident.kernels import _backend
from sglang_mm_resident.kernels._silu_fp8.launch import Settings
from tests.kernels import aot

each_shape = pytest.mark.parametrize("shape", mrope.SHAPES.values(), ids=mrope.SHAPES)


@each_shape
def test_the_twin_and_its_peer_compute_the_same_thing(shape, monkeypatch):
    monkeypatch.setattr(_backend, "INTERPRETING", False)
    layer = mrope.Layer(shape, 2, "cpu", torch.float32)
    ours, stock = layer.calls().values()
    expected = stock()
    ours()
    torch.testing.assert_close((layer.q, layer.k), expected, rtol=0, atol=1e-6)


@pytest.mark.gpu
@each_shape
def test_the_fused_contenders_compute_the_same_thing(shape):
    results = []
    for side in ("ours", "SGLang"):
        torch.manual_seed(0)
        layer = mrope.Layer(shape, 5, "cuda", torch.float16)
        layer.calls(shape.fusions[-1])[side]()
        results.append((layer.qkv, layer.keys, layer.values))
    # SGLang rounds the norm, both products and their sum. Values are under 8, in steps of 2**-8.
    torch.testing.assert_close(*results, rtol=0, atol=3 * 2**-8)


@pytest.mark.parametrize(("mean", "skewed"), [(4, False), (700, True), (2048, True)])
def test_every_routing_has_the_same_tokens(mean, skewed):
    counts = moe.Masked(4, 128, "cpu").counts(mean, skewed).tolist()
    assert sum(counts) == 4 * mean and max(counts) == (2048 if skewed else mean)


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the GPU's clock, with a function of each launch."""

    def use(cost):
        def on_gpu(calls):
            return {name: cost(*aot.capture(call)) for name, call in calls.items()}

        monkeypatch.setattr(timing, "on_gpu", on_gpu)

    return use


def test_mrope_tuning_keeps_the_fastest_setting_for_each_split_and_fusion(clock, monkeypatch):
    clock(lambda launch: 1 + abs(math.log2(launch.kwargs["num_warps"] / 2)))
    monkeypatch.setattr(mrope, "SHAPES", {"": mrope.SHAPES["Qwen3-VL-8B"]})
    kernel, table = mrope.tune("meta")
    assert (kernel, len(table)) == ("mrope", 4 * 3)
    assert "heads=4/1 size=128 rotary=128 neox 16-bit norm kv" in table
    assert all(settings == {"warps": 2} for settings in table.values())


def test_moe_tuning_keeps_the_fastest_settings(clock):
    clock(lambda launch: launch.programs * (1 + abs(launch.kwargs["STAGES"] - 2)))
    assert moe.best_settings(moe.Masked(*moe.MASKED[0], "meta")) == Settings(1, 2, 4, 8)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(value, *arguments):
        def measure(report):
            report.add("A table", "slow", {"ours": value, "one": 9, "other": 4}, 0.5)
            report.add("A table", "quick", {"ours": 1.25, "one": 9, "other": 20}, 0.5)

        monkeypatch.setitem(command.SUITES, "mrope", measure)
        monkeypatch.setattr(_backend, "INTERPRETING", False)
        return command.main(["--suite", "mrope", *arguments]), capsys.readouterr().out

    return run


@pytest.mark.parametrize(("value", "status", "verdict"), [(2.0, 0, "met"), (2.1, 1, "MISSED")])
def test_check_prints_the_worst_figure_last(run, value, status, verdict):
    got, output = run(value, "--check")
    assert got == status
    assert "1.25" in output
    assert output.splitlines()[-1] == (
        f"worst: A table: slow, ours over the best peer: {value / 4:.3g} (at most 0.5: {verdict})"
    )


def test_json_is_all_that_reaches_standard_output(run):
    status, output = run(2.1, "--json", "--check")
    document = json.loads(output)
    assert (status, document["version"]) == (1, 2)
    assert document["suites"]["mrope"]["tables"]["A table"][1]["ours"] == 1.25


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


def test_without_a_gpu_the_twin_is_timed_beside_stock(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(_backend, "INTERPRETING", False)
    monkeypatch.setattr(mrope, "SHAPES", {"GLM": mrope.SHAPES["GLM-4.1V"]})
    mrope.measure(report := Report())
    ((row,),), (target,) = report.tables.values(), report.targets
    assert (row["case"], target.value) == ("GLM", row["ours"] / row["SGLang"])
