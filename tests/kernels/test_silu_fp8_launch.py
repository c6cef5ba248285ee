"""How the work is split, what it compiles to, and the launch settings."""

import dataclasses
import multiprocessing
import os
from collections import Counter
from unittest import mock

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from sglang_mm_resident.kernels import _backend, _tuning, silu_mul_fp8_quant
from sglang_mm_resident.kernels._chip import chip_of
from sglang_mm_resident.kernels._silu_fp8.launch import (
    TABLE_NAME,
    Settings,
    launch,
    table_key,
)
from sglang_mm_resident.kernels._silu_fp8.spec import Quantisation, empty_outputs
from tests.kernels import aot
from tests.kernels import silu_formula as f

SPECS = [
    Quantisation(),
    Quantisation(32, "ue8m0_packed", alpha=1.702, limit=7.0),
    Quantisation(128, "ue8m0", limit=7.0, limit_after_silu=True),
]


def captured(tokens, spec, chip, layout="deepgemm"):
    x = torch.empty(256, tokens, 2 * 4224, dtype=torch.bfloat16, device="meta")
    counts = torch.empty(256, dtype=torch.int32, device="meta")
    outputs = empty_outputs(x, spec, layout)
    (only,) = aot.capture(lambda: launch(x, counts, *outputs, spec, chip=chip))
    return only


def compile_everything():
    binaries = {
        target: [captured(8, spec, aot.CHIPS[target]).compile(target).asm["ptx"] for spec in SPECS]
        for target in ("sm_90", "sm_100")
    }
    binaries["gfx942"] = [
        captured(8, dataclasses.replace(spec, fp8_dtype=torch.float8_e4m3fnuz), aot.CHIPS["gfx942"])
        .compile("gfx942")
        .asm["amdgcn"]
        for spec in SPECS
    ]
    variants = {
        captured(tokens, Quantisation(), aot.CHIPS["sm_90"], layout).variant("sm_90")
        for tokens in (1, 3, 16, 2048, 2**20)
        for layout in ("deepgemm", "column_major")
    }
    return binaries, variants


@pytest.fixture(scope="module")
def compiled():
    return aot.without_interpreter(compile_everything)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("sm_90", ["cp.async.cg", "cvt.rn.satfinite.e4m3x2"]),
        ("sm_100", ["cp.async.cg", "cvt.rn.satfinite.e4m3x2"]),
        ("gfx942", ["_load_dwordx4", "v_cvt_pk_fp8_f32", ".vgpr_spill_count: 0"]),
    ],
)
def test_it_compiles_to_wide_loads_and_hardware_conversion(compiled, target, expected):
    for code in compiled[0][target]:
        assert [text for text in expected if text not in code] == []


def test_one_compiled_kernel_serves_every_token_count(compiled):
    assert len(compiled[1]) == 1


def codes_by_program(counts):
    """How many codes each program really stores."""
    x = f.activations(len(counts), max(counts), 256, "cpu")
    written, store = Counter(), interpreter_builder.create_masked_store

    def counting_store(pointers, values, mask, *args):
        if values.dtype.is_fp8():
            written[interpreter_builder.grid_idx] += int(mask.data.sum())
        store(pointers, values, mask, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter_builder, "create_masked_store", counting_store)
        silu_mul_fp8_quant(x, torch.tensor(counts))
    return list(written.values())


def in_the_interpreter(function, *args):
    if _backend.INTERPRETING:
        return function(*args)
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"), spawn.Pool(1) as pool:
        return pool.apply(function, args)


@pytest.mark.parametrize("counts", [[0, 0, 128, 0], [32] * 4], ids=["skewed", "even"])
def test_programs_get_equal_shares_whatever_the_routing(counts):
    assert in_the_interpreter(codes_by_program, counts) == [2 * 256] * 64


def test_expected_rows_size_the_grid_within_its_limits():
    x = torch.empty(256, 2048, 2 * 768, dtype=torch.bfloat16, device="meta")
    counts = torch.empty(256, dtype=torch.int32, device="meta")

    def workers(rows):
        (only,) = aot.capture(lambda: silu_mul_fp8_quant(x, counts, expected_rows=rows))
        return only.grid[1]

    assert [workers(rows) for rows in (0, 300, 40_000, 10**12)] == [64, 75, 10_000, 65_535]


def test_a_wrong_guess_at_the_rows_changes_no_value(device):
    x, counts = f.activations(2, 300, 128, device), torch.tensor([3, 1], device=device)
    out = f.marked(empty_outputs(x, Quantisation()))
    chip = dataclasses.replace(chip_of(device), multiprocessors=1)
    launch(x, counts, *out, Quantisation(), Settings(rows_per_program=1), chip, expected_rows=512)
    f.assert_right(out, x, counts)
    f.assert_dead_rows_untouched(out, counts)


def test_a_tuning_table_sets_the_launch_and_keeps_the_values(monkeypatch, tmp_path, device):
    settings = {"warps": 4, "stages": 1, "most_blocks": 1}
    path = tmp_path / "table.json"
    _tuning.save(path, "any", {TABLE_NAME: {table_key(1280, 128): settings}})
    monkeypatch.setenv(_tuning.VARIABLE, str(path))
    x, counts = f.activations(2, 3, 1280, device), torch.tensor([3, 1], device=device)
    (only,) = aot.capture(lambda: silu_mul_fp8_quant(x, counts))
    assert [only.kwargs[name] for name in ("num_warps", "STAGES", "BLOCKS")] == [4, 1, 1]
    f.assert_right(silu_mul_fp8_quant(x, counts), x, counts)


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Settings)])
def test_a_setting_out_of_range_is_named(name):
    with pytest.raises(ValueError, match=f"{name} must be"):
        Settings(**{name: 100})
