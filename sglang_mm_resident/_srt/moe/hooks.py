"""Runs our SiLU-multiply + FP8 kernel between the two GEMMs of SGLang's masked DeepGEMM runner."""

import importlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from sglang_mm_resident import _switches
from sglang_mm_resident._srt import compat, status
from sglang_mm_resident._srt.moe import check as moe_check
from sglang_mm_resident._srt.moe.check import Variant
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident.kernels import _backend
from sglang_mm_resident.kernels._silu_fp8.op import silu_mul_fp8_quant
from sglang_mm_resident.kernels._silu_fp8.spec import GROUP_SIZES, Quantised, Spec

logger = logging.getLogger(__name__)

_RUNNER_MODULE = "sglang.srt.layers.moe.moe_runner.deep_gemm"
_ACTIVATION_OPTIONS = ("swiglu_limit", "swizzle", "gemm1_alpha", "gemm1_clamp_limit")
# These size stock's grid, or ask for the fp32 arithmetic that we always use.
_KNOWN_OPTIONS = {*_ACTIVATION_OPTIONS, "topk", "num_real_tokens", "silu_mul_keep_fp32"}

_KERNEL_CALLS = status.Counter("moe.kernel_calls", "Calls of our SiLU + FP8 kernel")
_STOCK_CALLS = status.Counter("moe.stock_calls", "Calls of SGLang's SiLU + FP8 kernel")
_LATE_CHECKS = status.Counter("moe.late_checks", "Kernel variants checked after start-up")
_REASONS = status.Reasons(
    "moe",
    "an MoE activation",
    unknown_arguments="it has arguments that we do not know",
    no_triton="the device has no Triton",
    swizzle="its input is swizzled",
    group_size="its group size is not supported",
    activation="its mix of alpha and limits is not supported",
    unchecked="its variant first appeared during graph capture",
)

# One for the process, like the compiled kernels that it vouches for: a draft model shares both.
_checked: set[Variant] = set()
# SGLang tells the two GEMMs how many rows an expert should get, but not the activation between.
_expected_mean: ContextVar[int] = ContextVar("expected_mean", default=0)


def seams() -> list[Seam]:
    if not _switches.MOE.on:
        return []
    uses = ("gateup_output", "masked_m", "group_size", *_ACTIVATION_OPTIONS)
    gemms = f"{_RUNNER_MODULE}.DeepGemmRunnerCore._run_masked_gemm"
    return [
        Seam(f"{_RUNNER_MODULE}._varlen_deep_gemm_silu_mul_quant", _silu_mul_quant, uses),
        Seam(gemms, _note_expected_mean, ("runner_input",)),
    ]


def prepare(runner: Any) -> None:
    """Checks, and so compiles, every variant of the kernel that the runner's model will call."""
    status.facts["moe.enabled"] = _switches.MOE.on
    for counter in (_KERNEL_CALLS, _STOCK_CALLS, _LATE_CHECKS):
        counter.add(0)
    if not _switches.MOE.on:
        return
    plans = set(_model_plans(runner.model, runner.device))
    variants = {plan for plan in plans if isinstance(plan, Variant)}
    for variant in variants - _checked:
        _check(variant)
    if variants:
        logger.info("The SiLU + FP8 kernel agrees with its twin in %d variant(s).", len(variants))
        return
    cause = "no layer has quantised SiLU experts on the deep_gemm MoE runner"
    if plans:
        cause = f"its experts need stock code ({', '.join(sorted(map(str, plans)))})"
    logger.warning("%s is on, but has no effect on this model: %s.", _switches.MOE.variable, cause)


@torch.compiler.disable
def _note_expected_mean(
    original: Callable[..., torch.Tensor], core: Any, runner_input: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    previous = _expected_mean.set(int(runner_input.expected_m or 0))
    try:
        return original(core, runner_input, *args, **kwargs)
    finally:
        _expected_mean.reset(previous)


# Dynamo would guard on the counters and recompile at every call. The GEMMs on either side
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
    # The first of `args` is topk.
    if len(args) > 1 or not options.keys() <= _KNOWN_OPTIONS:
        plan: Variant | str = "unknown_arguments"
    else:
        plan = _plan(gateup_output, group_size, options)
    if isinstance(plan, Variant) and plan not in _checked:
        plan = _check_late(plan)
    if isinstance(plan, str):
        _STOCK_CALLS.add()
        _REASONS.add(plan)
        return original(gateup_output, masked_m, group_size, *args, **options)
    _KERNEL_CALLS.add()
    rows = _expected_mean.get() * plan.experts
    return silu_mul_fp8_quant(gateup_output, masked_m, **vars(plan.spec), expected_rows=rows)


def _plan(x: torch.Tensor, group_size: int, options: dict[str, Any]) -> Variant | str:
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
    packed = importlib.import_module(_RUNNER_MODULE).deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0
    spec = Spec(group_size, "ue8m0_packed" if packed else "fp32", **activation)
    return Variant(x.device, x.dtype, experts, width // 2, spec)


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
    return {"limit": clamp, "limit_after_silu": True} if compat.stock_clamps_after_silu() else None


def _model_plans(model: torch.nn.Module, device: str) -> Iterator[Variant | str]:
    core_class = importlib.import_module(_RUNNER_MODULE).DeepGemmRunnerCore
    for layer in model.modules():
        core = getattr(getattr(layer, "runner", None), "runner_core", None)
        weight = getattr(layer, "w13_weight", None)
        if not isinstance(core, core_class) or weight is None or weight.dtype == torch.bfloat16:
            continue
        if core.config.activation != "silu" or not core.config.is_gated:
            continue
        options = vars(core.config) | {
            "swiglu_limit": core.swiglu_limit,
            "swizzle": core.use_swizzle,
        }
        experts, width = weight.shape[:2]
        # The first GEMM's output is bf16 whatever the model's dtype.
        x = torch.empty((experts, 0, width), dtype=torch.bfloat16, device=device)
        yield _plan(x, _group_size(layer.quant_method), options)


def _group_size(quant_method: Any) -> int:
    """The runner quantises activations in groups as wide as the second GEMM's weight blocks."""
    block = getattr(quant_method, "w2_weight_block_size", None) or getattr(
        getattr(quant_method, "quant_config", None), "weight_block_size", None
    )
    return block[1] if block else 128


def _check(variant: Variant) -> None:
    moe_check.check(variant)
    _checked.add(variant)


def _check_late(variant: Variant) -> Variant | str:
    """For a call that the model's layers did not foretell. It comes in SGLang's warm-up pass."""
    # The check reads its result on the host, which a capture forbids.
    if variant.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "unchecked"
    logger.warning("Checking an unforeseen variant of the SiLU + FP8 kernel: %s", variant)
    _LATE_CHECKS.add()
    _check(variant)
    return variant
