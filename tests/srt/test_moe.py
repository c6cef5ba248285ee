"""Our kernel at its call site, inside SGLang's own MoE layer and masked DeepGEMM runner."""

import inspect
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from sglang.kernels.ops.moe.ep_moe_kernels import silu_and_mul_masked_post_quant_fwd
from sglang.kernels.ops.quantization.fp8_kernel import create_per_token_group_quant_fp8_output_scale
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import deep_gemm
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context, get_flags, get_parallel
from sglang.version import __version__ as sglang_version

from sglang_mm_resident import _switches
from sglang_mm_resident._srt import moe, seams, status
from sglang_mm_resident._srt.moe import calls, masked
from sglang_mm_resident._srt.moe import check as moe_check
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident.kernels import _backend
from tests.kernels import aot
from tests.kernels import silu_formula as f

CALL_SITE = "_varlen_deep_gemm_silu_mul_quant"
EXPERTS, TOKENS, HIDDEN = 3, 6, 512
ALPHA = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 3.0}


@pytest.fixture(autouse=True)
def hooked(monkeypatch):
    monkeypatch.setenv(_switches.MOE.variable, "1")
    monkeypatch.setattr(deep_gemm, CALL_SITE, inspect.unwrap(getattr(deep_gemm, CALL_SITE)))
    core = deep_gemm.DeepGemmRunnerCore
    monkeypatch.setattr(core, "_run_masked_gemm", inspect.unwrap(core._run_masked_gemm))
    monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())
    monkeypatch.setattr(status, "counts", defaultdict(int))
    monkeypatch.setattr(status, "facts", {})
    monkeypatch.setattr(STATE, "_parts", {calls.Checked: calls.Checked(on=True)})
    # The full check has tests of its own.
    monkeypatch.setattr(moe_check, "_ROWS", 1)
    use_ue8m0(monkeypatch, False)
    seams.install(masked.seams())
    alone = dict(moe_ep_size=1, moe_ep_rank=0, moe_tp_size=1, moe_tp_rank=0, tp_group=None)
    with (
        get_context().override_server_args(),
        get_parallel().override(**alone),
        get_flags().moe.override(runner_backend=MoeRunnerBackend.DEEP_GEMM),
    ):
        yield


@pytest.fixture
def x(device):
    return f.activations(EXPERTS, TOKENS, HIDDEN, device)


@pytest.fixture
def counts(device):
    return torch.tensor([TOKENS, 0, 2], dtype=torch.int32, device=device)


def use_ue8m0(monkeypatch, on):
    """SGLang sets this from the GPU: on for Blackwell, off for Hopper."""
    monkeypatch.setattr(deep_gemm_wrapper, "DEEPGEMM_SCALE_UE8M0", on)
    monkeypatch.setattr(deep_gemm_wrapper, "DEEPGEMM_NEED_TMA_ALIGNED_SCALES", False)


def moe_layer(hidden=HIDDEN, block=128, **options):
    config = block and Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, block])
    shape = dict(num_experts=EXPERTS, hidden_size=128, intermediate_size=hidden, top_k=2)
    return FusedMoE(
        **shape, layer_id=0, params_dtype=torch.bfloat16, quant_config=config, **options
    )


def prepare(device, *layers):
    model = torch.nn.ModuleList(layers).to(device)
    moe.prepare(SimpleNamespace(model=model, dtype=torch.bfloat16, is_draft_worker=False))


def second_gemm_input(layer, x, counts):
    """Runs the layer's runner. DeepGEMM needs a GPU, so its first GEMM is made to give `x`."""
    inputs = []

    def gemm(lhs, rhs, out, *args, **kwargs):
        inputs.append(lhs)
        if len(inputs) == 1:
            out.copy_(x)

    hidden_states = x.new_empty((*x.shape[:2], 128), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((*x.shape[:2], 1), dtype=torch.int32)
    given = deep_gemm.DeepGemmRunnerInput(hidden_states, scales, True, counts, expected_m=2)
    block_shape = layer.quant_config.weight_block_size
    weights = deep_gemm.DeepGemmMoeQuantInfo(
        layer.w13_weight, layer.w2_weight, use_fp8=True, block_shape=block_shape
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deep_gemm_wrapper, "grouped_gemm_nt_f8f8bf16_masked", gemm)
        layer.runner.runner_core.run(given, weights, {"hidden_states_device": x.device})
    return inputs[1]


def stock_output(x, counts, **options):
    before = dict(status.counts)
    outputs = inspect.unwrap(getattr(deep_gemm, CALL_SITE))(x.float(), counts, 128, 2, **options)
    assert status.counts == before
    return outputs


def assert_same(ours, stocks, counts):
    live = f.live_rows(counts, TOKENS)
    codes, scales = (f.rows_of(each, live) for each in stocks)
    f.assert_close(ours, live, f.code_numbers(codes), f.scale_values(scales, HIDDEN // 128))


def test_the_seam_holds_and_only_when_asked_for(monkeypatch, device):
    assert len(masked.seams()) == 2 and seams.faults(masked.seams()) == []
    monkeypatch.delenv(_switches.MOE.variable)
    assert masked.seams() == []
    prepare(device, moe_layer())
    assert "needs SGLANG_MM_RESIDENT_MOE=1" in status.facts["moe.reason"]


# Stock gets fp32 copies throughout: on bf16 it rounds its intermediates, and we do not.
@pytest.mark.parametrize("ue8m0", [False, True])
def test_plain_silu_equals_stocks_triton_kernel(monkeypatch, device, x, counts, ue8m0):
    use_ue8m0(monkeypatch, ue8m0)
    layer = moe_layer()
    prepare(device, layer)
    ours = second_gemm_input(layer, x, counts)

    codes = torch.empty_like(ours[0])
    scales = x.new_empty((EXPERTS, TOKENS, HIDDEN // 128), dtype=torch.float32)
    silu_and_mul_masked_post_quant_fwd(x.float(), codes, scales, 128, counts, scale_ue8m0=ue8m0)
    assert_same(ours, (codes, scales), counts)
    assert status.facts == {"moe.enabled": True}
    assert status.counts == {"moe.kernel_calls": 1, "moe.stock_calls": 0, "moe.late_checks": 0}


@pytest.mark.parametrize("ue8m0", [False, True])
def test_alpha_equals_stock(monkeypatch, x, counts, ue8m0):
    use_ue8m0(monkeypatch, ue8m0)
    ours = second_gemm_input(moe_layer(**ALPHA), x, counts)
    stocks = stock_output(x, counts, num_real_tokens=TOKENS, **ALPHA)
    assert ours[1].dtype == stocks[1].dtype
    assert_same(ours, stocks, counts)
    assert status.counts["moe.kernel_calls"] == 1


@pytest.mark.parametrize("clamp", [None, 1.0])
def test_swiglu_limit_equals_the_formula(x, counts, clamp):
    """Stock's kernel for this is CUDA only. It ignores a gemm1_clamp_limit beside it."""
    ours = second_gemm_input(moe_layer(swiglu_limit=2.5, gemm1_clamp_limit=clamp), x, counts)
    f.assert_right(ours, x, counts, limit=2.5)


def test_a_clamp_without_alpha_does_what_this_version_does(x, counts):
    if sglang_version == "0.5.23":
        assert_left_to_stock("activation", x, counts, 128, gemm1_clamp_limit=2.0)
    else:
        ours = second_gemm_input(moe_layer(gemm1_clamp_limit=2.0), x, counts)
        assert_same(ours, stock_output(x, counts, gemm1_clamp_limit=2.0), counts)


@pytest.mark.parametrize("ue8m0", [False, True])
def test_scales_are_laid_out_as_sglang_allocates_them_for_deepgemm(
    monkeypatch, device, counts, ue8m0
):
    use_ue8m0(monkeypatch, ue8m0)
    x = f.activations(EXPERTS, TOKENS, 768, device)
    codes, ours = second_gemm_input(moe_layer(768), x, counts)
    stocks = create_per_token_group_quant_fp8_output_scale(
        codes.shape, device, 128, True, True, ue8m0
    )
    assert (ours.dtype, ours.shape, ours.stride()) == (stocks.dtype, stocks.shape, stocks.stride())
    assert ours.untyped_storage().nbytes() == stocks.untyped_storage().nbytes()


def assert_left_to_stock(reason, *args, **options):
    def stock(*given_args, **given_options):
        return given_args, given_options

    seam, _ = masked.seams()
    assert seam.hook(stock, *args, **options) == (args, options)
    assert status.counts == {"moe.stock_calls": 1, f"moe.stock_reasons.{reason}": 1}


@pytest.mark.parametrize(
    ("reason", "args", "options"),
    [
        ("swizzle", (128,), {"swizzle": True}),
        ("group_size", (8,), {}),
        ("activation", (128,), {"gemm1_alpha": 1.702}),
        ("activation", (128,), ALPHA | {"gemm1_alpha": 0.0}),
        ("activation", (128,), ALPHA | {"swiglu_limit": 7.0}),
        ("activation", (128,), ALPHA | {"silu_mul_keep_fp32": True}),
        ("unknown_arguments", (128,), {"added_in_a_later_release": 1}),
        ("unknown_arguments", (128, 2, 7.0), {}),
    ],
)
def test_other_calls_go_to_stock_and_are_counted(x, counts, reason, args, options):
    assert_left_to_stock(reason, x, counts, *args, **options)


def test_the_kernel_is_told_as_many_rows_as_the_gemms_expect(monkeypatch, x, counts):
    told, quantise = [], masked.silu_mul_fp8_quant

    def recording(*args, **options):
        told.append(options["expected_rows"])
        return quantise(*args, **options)

    monkeypatch.setattr(masked, "silu_mul_fp8_quant", recording)
    second_gemm_input(moe_layer(), x, counts)
    assert told == [2 * EXPERTS]


def test_a_device_without_triton_keeps_stocks_kernel(monkeypatch, x, counts):
    monkeypatch.setattr(_backend, "uses_triton", lambda tensor: False)
    assert_left_to_stock("no_triton", x, counts, 128)


def test_prepare_warms_each_variant_once_and_serving_needs_no_other(device, x, counts):
    layers = [moe_layer(), moe_layer(), moe_layer(block=32), moe_layer(**ALPHA)]
    prepare(device, *layers)
    assert len(STATE.get(calls.Checked).shapes) == 3
    assert aot.capture(lambda: prepare(device, *layers)) == []
    for layer in layers:
        assert len(aot.capture(lambda layer=layer: second_gemm_input(layer, x, counts))) == 1
    assert status.counts == {"moe.kernel_calls": 4, "moe.stock_calls": 0, "moe.late_checks": 0}


def test_an_unforeseen_variant_is_checked_before_its_first_use(x, counts):
    for _ in range(2):
        second_gemm_input(moe_layer(), x, counts)
    assert status.counts == {"moe.kernel_calls": 2, "moe.late_checks": 1}


def test_a_model_that_never_reaches_the_kernel_says_why(device):
    prepare(device, torch.nn.Linear(1, 1), moe_layer(block=None))
    assert status.facts["moe.reason"].startswith("no layer has FP8 experts")
    prepare(device, moe_layer(gemm1_alpha=1.702))
    assert status.facts["moe.reason"] == "the experts' activation is not supported"
    assert not status.facts["moe.enabled"]


def test_switched_off_prepare_only_reports(monkeypatch, device):
    monkeypatch.setenv(_switches.MOE.variable, "0")
    assert aot.capture(lambda: prepare(device, moe_layer())) == moe.seams() == []
    assert status.facts == {"moe.enabled": False, "moe.reason": "SGLANG_MM_RESIDENT_MOE is off"}
