"""A stored tuning table changes the launch, and a bad one is refused with its cause."""

import pytest
import torch

from sglang_mm_resident.kernels import _backend, _tuning, apply_mrope, silu_mul_fp8_quant
from sglang_mm_resident.kernels._mrope import launch as mrope_launch
from sglang_mm_resident.kernels._mrope import op as mrope_op
from tests.kernels import aot
from tests.kernels.mrope_cases import CASES, make_call, run_and_judge

CASE = CASES["qwen3-vl"]
# As the first release writes it. Every later release must read this.
VERSION_1 = """{
  "version": 1,
  "gpu": "NVIDIA H100 80GB HBM3",
  "kernels": {"mrope": {"heads=32/8 size=128 rotary=128 neox 16-bit norm kv": {"warps": 8}}}
}"""


@pytest.fixture
def table(tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    monkeypatch.setenv(_tuning.VARIABLE, str(path))
    mrope_op._runner.cache_clear()
    yield path
    mrope_op._runner.cache_clear()


def fused_call(device):
    return make_call(CASE, device, torch.bfloat16, norm=True, kv_write=True)[0]


def warps(call):
    (launch,) = aot.capture(lambda: apply_mrope(**call))
    return launch.kwargs["num_warps"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_table_sets_its_own_shapes_and_no_others(table, encoding, device):
    table.write_text(VERSION_1, encoding=encoding)
    assert warps(fused_call(device)) == 8
    assert warps(make_call(CASE, device, torch.bfloat16)[0]) < 8


@pytest.mark.parametrize("count", mrope_launch.WARP_CHOICES)
def test_every_setting_is_correct(table, count, device):
    key = "heads=32/8 size=128 rotary=128 neox 16-bit norm kv"
    _tuning.save(table, "any", {"mrope": {key: {"warps": count}}})
    assert warps(fused_call(device)) == count
    run_and_judge(apply_mrope, CASE, fused_call(device))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2, but this release reads version 1"),
        (VERSION_1, "[]", "has version None"),
        ("}}}", "}}", "cannot read .*tuning.json: Expecting"),
        ('"kernels"', '"kernel"', "kernels must be an object"),
        (": 8}", ': "8"}', "warps must be a positive integer, not '8'"),
        (": 8}", ": 3}", r"warps must be one of \(1, 2, 4, 8\), not 3"),
        ('"warps"', '"wraps"', "unexpected keyword argument 'wraps'"),
        ('"mrope"', '"mrop"', "no kernel is named 'mrop'; there are 'mrope' and 'silu_mul_fp8'"),
        pytest.param(VERSION_1, "[" * 100_000, "cannot read .*recursion", id="nested"),
        (None, None, "cannot read .*No such file"),
    ],
)
@pytest.mark.parametrize("triton", [True, False], ids=["kernel", "twin"])
def test_either_op_refuses_a_bad_table(table, old, new, message, triton, monkeypatch):
    if old is not None:
        table.write_text(VERSION_1.replace(old, new))
    monkeypatch.setattr(_backend, "INTERPRETING", triton)
    for call in (
        lambda: apply_mrope(**fused_call(torch.device("cpu"))),
        lambda: silu_mul_fp8_quant(torch.ones(1, 1, 256), torch.tensor([1])),
    ):
        with pytest.raises(ValueError, match=f"SGLANG_MM_RESIDENT_TUNING: .*{message}"):
            call()
