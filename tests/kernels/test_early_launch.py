"""A kernel that is launched early must still see all that the kernel before it wrote."""

import pytest
import torch
import triton
import triton.language as tl

from sglang_mm_resident.kernels import apply_mrope
from sglang_mm_resident.kernels._chip import chip_of
from sglang_mm_resident.kernels._silu_fp8 import routed
from tests.kernels import silu_formula as f
from tests.kernels.mrope_cases import CASES, make_call, run_and_judge

pytestmark = pytest.mark.gpu


@triton.jit
def _copy_late(source, target, count, EARLY_LAUNCH: tl.constexpr):
    """Lets the next kernel start, and only writes 2 ms later."""
    if EARLY_LAUNCH:
        tl.extra.cuda.gdc_launch_dependents()
        start = tl.extra.cuda.globaltimer()
        now = start
        while now - start < 2_000_000:
            now = tl.extra.cuda.globaltimer()
    for first in range(0, count, 1024):
        at = first + tl.arange(0, 1024)
        tl.store(target + at, tl.load(source + at, at < count), at < count)


def after_a_late_write(tensor, call):
    """Runs `call` while `tensor` holds zeros, which the kernel before it is about to replace."""
    memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    values = memory.clone()
    memory.zero_()
    _copy_late[(1,)](values, memory, len(memory), chip_of(tensor.device).early_launch)
    call()


@pytest.mark.parametrize("name", ["q", "positions", "cos_sin_cache", "k_norm_weight", "slots"])
def test_mrope_waits_for(name, device):
    case = CASES["qwen3-vl"]
    call, _ = make_call(case, device, torch.bfloat16, norm=True, kv_write=True)

    def rotate(**call):
        after_a_late_write(call[name], lambda: apply_mrope(**call))

    # The first call compiles, and so comes too late to race.
    for _ in range(3):
        run_and_judge(rotate, case, call)


def test_routed_silu_waits_for_its_input(device):
    x = f.activations(1, 8, 768, device)[0]
    expected, outputs = f.formula(x), routed.empty_outputs(x, 128)
    for _ in range(3):
        after_a_late_write(x, lambda: routed.launch(x, routed.Routing(), *outputs))
        f.assert_close(outputs, torch.ones(8, dtype=torch.bool), *expected)
