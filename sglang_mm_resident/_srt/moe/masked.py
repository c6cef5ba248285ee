"""Our kernel between the two products of SGLang's masked DeepGEMM runner."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper

from sglang_mm_resident._srt import compat
from sglang_mm_resident._srt.moe.calls import Checked
from sglang_mm_resident._srt.moe.check import MaskedShape
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._switches import MOE
from sglang_mm_resident.kernels import _backend
from sglang_mm_resident.kernels._silu_fp8.op import silu_mul_fp8_quant
from sglang_mm_resident.kernels._silu_fp8.spec import GROUP_SIZES, Quantisation, Quantised

_MODULE = "sglang.srt.layers.moe.moe_runner.deep_gemm"
_ACTIVATION_OPTIONS = ("swiglu_limit", "swizzle", "gemm1_alpha", "gemm1_clamp_limit")
# These size stock's grid, or ask for the fp32 arithmetic that we always use.
_KNOWN_OPTIONS = {*_ACTIVATION_OPTIONS, "topk", "num_real_tokens", "silu_mul_keep_fp32"}


@dataclass
class _Expected:
    """SGLang tells the two products how many rows an expert should get, but not the activation."""

    mean: int = 0


def seams() -> list[Seam]:
    if not MOE.asked_for:
        return []
    uses = ("gateup_output", "masked_m", "group_size", *_ACTIVATION_OPTIONS)
    return [
        Seam(f"{_MODULE}._varlen_deep_gemm_silu_mul_quant", _silu_mul_quant, uses),
        Seam(f"{_MODULE}.DeepGemmRunnerCore._run_masked_gemm", _note_mean, ("runner_input",)),
    ]


def plan_for(layer: Any) -> MaskedShape | str | None:
    """None unless the layer has quantised experts on this runner."""
    runner, weight = getattr(layer, "runner", None), layer.w13_weight
    if not (runner and runner.runner_backend.is_deep_gemm()) or weight.dtype == torch.bfloat16:
        return None
    if not MOE.asked_for:
        return "not_asked_for"
    core, method = runner.runner_core, layer.quant_method
    if core.config.activation != "silu" or not core.config.is_gated:
        return "activation"
    options = vars(core.config) | {"swiglu_limit": core.swiglu_limit, "swizzle": core.use_swizzle}
    # Activations are quantised in groups as wide as the second product's weight blocks.
    block = getattr(method, "w2_weight_block_size", None) or getattr(
        getattr(method, "quant_config", None), "weight_block_size", None
    )
    # The first product's output is bf16 whatever the model's dtype.
    x = weight.new_empty((len(weight), 0, weight.shape[1]), dtype=torch.bfloat16)
    return _plan(x, block[1] if block else 128, options)


@torch.compiler.disable
def _note_mean(
    original: Callable[..., torch.Tensor], core: Any, runner_input: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    STATE.put(_Expected(int(runner_input.expected_m or 0)))
    return original(core, runner_input, *args, **kwargs)


# Dynamo would guard on the counters and recompile at every call. The products on either side
# already break its graph.
@torch.compiler.disable
def _silu_mul_quant(
    original: Callable[..., Quantised],
    gateup_output: torch.Tensor,
    masked_m: torch.Tensor,
    group_size: int,
    *args: Any,
    **options: Any,
) -> Quantised:
    known = len(args) <= 1 and options.keys() <= _KNOWN_OPTIONS  # the first of `args` is topk
    plan = _plan(gateup_output, group_size, options) if known else "unknown_arguments"
    checked = STATE.of(Checked)
    if not (checked.on and (shape := checked.admit(plan))):
        return original(gateup_output, masked_m, group_size, *args, **options)
    rows = STATE.of(_Expected).mean * shape.experts
    return silu_mul_fp8_quant(gateup_output, masked_m, **vars(shape.spec), expected_rows=rows)


def _plan(x: torch.Tensor, group_size: int, options: dict[str, Any]) -> MaskedShape | str:
    """The variant that computes what stock would, or the reason to leave the call to stock."""
    experts, _, width = x.shape
    if not _backend.uses_triton(x):
        return "no_triton"
    if options.get("swizzle"):
        return "swizzle"
    if group_size not in GROUP_SIZES or width % (2 * group_size):
        return "group_size"
    activation = _activation(options)
    if activation is None:
        return "activation"
    scale_format = "ue8m0_packed" if deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0 else "fp32"
    spec = Quantisation(group_size, scale_format, **activation)
    return MaskedShape(x.device, x.dtype, experts, width // 2, spec)


def _activation(options: dict[str, Any]) -> dict[str, Any] | None:
    """Stock's options as ours, or None for a mix that stock rejects or treats as a special case."""
    alpha, clamp = options.get("gemm1_alpha"), options.get("gemm1_clamp_limit")
    swiglu_limit = options.get("swiglu_limit")
    if any(
        value is not None and not 0 < value < torch.inf for value in (alpha, clamp, swiglu_limit)
    ):
        return None
    if alpha is None and (clamp is None or swiglu_limit is not None):
        return {"limit": swiglu_limit}
    if clamp is None or swiglu_limit is not None or options.get("silu_mul_keep_fp32"):
        return None
    if alpha is not None:
        return {"alpha": alpha, "limit": clamp}
    # 0.5.23 ignores a gemm1_clamp_limit that comes without gemm1_alpha.
    return {"limit": clamp, "limit_after_silu": True} if compat.IS_1 else None
