"""`python -m bench.kernels`: its counting, its MRoPE suite and its command line."""

import dataclasses
import json
import math

import pytest
import torch

from bench.kernels import __main__ as command
from bench.kernels import aot, mrope, sass
from bench.kernels.mrope_contenders import OURS, QWEN3, SGLANG, SHAPES, TORCH, Inputs
from bench.kernels.report import Report
from bench.targets import Target
from sglang_mm_resident.kernels import _backend

DUMP = """
  REG:24 STACK:8 SHARED:0 LOCAL:0
        /*0000*/                   LDG.E.64 R2, desc[UR4][R2.64] ;   /* 0x0000000402027981 */
                                                                     /* 0x000ea2000c1e1b00 */
        /*0010*/              @!P0 LDG.E.U16 R4, desc[UR4][R2.64] ;
        /*0020*/                   STG.E.128 desc[UR4][R2.64], R4 ;
        /*0030*/               @P1 BRA 0x20 ;
        /*0040*/                   BRA.U !UP0, 0x10 ;
        /*0050*/                   STG.E desc[UR4][R2.64], R4 ;
        /*0060*/                   EXIT ;
        /*0070*/                   BRA 0x70;
        /*0080*/                   NOP;
"""


def test_counts_multiply_out_warps_and_nested_loops():
    counts = sass.parse(DUMP).count(warps=2, trips=(3, 5))
    assert counts == sass.Counts(
        instructions=2 * (3 + 3 * (2 + 5 * 2)),
        loads={16: 6, 64: 2},
        stores={32: 2, 128: 30},
        registers=24,
        spill_bytes=8,
    )


def test_a_loop_is_never_silently_counted_once():
    with pytest.raises(ValueError, match="2 loops, but 0 trip counts"):
        sass.parse(DUMP).count()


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


def count_on_sm_90():
    report = Report()
    mrope.count(report, ["sm_90"])
    return report


def test_the_mrope_kernel_meets_its_static_targets():
    report = aot.without_interpreter(count_on_sm_90)
    assert len(report.targets) == 14
    assert [str(target) for target in report.targets if not target.met] == []
    (rows,) = report.tables.values()
    assert [row["tokens"] for row in rows if row["kernel"] == OURS] == [[1, 32, 512, 8192]] * 4


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"instructions": 801}, ["instructions / SGLang's"]),
        ({"loads": {16: 11, 128: 20}}, ["loads / SGLang's"]),
        ({"loads": {64: 2, 128: 19}}, ["accesses to q and k under 128 bits"]),
        ({"stores": {64: 40}}, ["accesses to q and k under 128 bits"]),
        ({"spill_bytes": 4}, ["spill bytes"]),
    ],
)
def test_each_static_target_can_fail_at_one_token_count(change, missed):
    good = sass.Counts(800, {16: 10, 128: 20}, {128: 20}, 96, 0)
    stock = sass.Counts(1600, {16: 300}, {128: 20}, 48, 0)
    counts = {OURS: [good, dataclasses.replace(good, **change)], SGLANG: [stock, stock]}
    targets = mrope.count_targets(QWEN3, counts)
    assert [target.name.split(", ")[-1] for target in targets if not target.met] == missed


def test_tuning_keeps_the_cheapest_setting_for_each_split_and_fusion():
    def cost(call):
        (launch,) = aot.capture(call)
        return 1 + abs(math.log2(launch.kwargs["num_warps"] / 4))

    table = mrope.tune(cost, "meta", [QWEN3])["mrope"]
    assert len(table) == 4 * 3
    assert "heads=4/1 size=128 rotary=128 neox 16-bit norm kv" in table
    assert all(settings == {"warps": 4} for settings in table.values())


@pytest.fixture
def run(monkeypatch, capsys):
    def run(value, *arguments):
        targets = [Target("speed-up", value, 2, at_least=True), Target("spills", 0, 0)]
        report = Report({"A table": [{"kernel": "ours", "loads": {128: 16.0}}]}, targets)
        monkeypatch.setattr(mrope, "measure", lambda: report)
        monkeypatch.setattr(_backend, "INTERPRETING", False)
        return command.main(["--suite", "mrope", *arguments]), capsys.readouterr().out

    return run


@pytest.mark.parametrize(("value", "status", "verdict"), [(2.0, 0, "met"), (1.9, 1, "MISSED")])
def test_check_prints_the_worst_figure_last(run, value, status, verdict):
    got, output = run(value, "--check")
    assert got == status
    assert "16 x 128" in output
    assert output.splitlines()[-1] == f"worst: speed-up: {value:.3g} (at least 2: {verdict})"


def test_json_is_all_that_reaches_standard_output(run):
    status, output = run(1.9, "--json", "--check")
    document = json.loads(output)
    assert (status, document["version"]) == (1, 1)
    assert document["suites"]["mrope"]["tables"]["A table"][0]["loads"] == {"128": 16}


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
    (rows,) = report.tables.values()
    assert {OURS, SGLANG, TORCH} <= {row["kernel"] for row in rows}
    assert all(0 < row["p20 us"] <= row["median us"] <= row["p80 us"] for row in rows)
