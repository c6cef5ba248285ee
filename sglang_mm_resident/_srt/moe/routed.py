"""Our kernel between the two products of SGLang's default MoE runner, Triton's.

SGLang runs the whole sequence in one function, which we still call. It hands each product its
input's scales without reading them, so a `_Relay` goes in their place. The first product's output
is quantised at once and emptied, which leaves SGLang's activation nothing to launch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled

from sglang_mm_resident._srt.moe.calls import Checked
from sglang_mm_resident._srt.moe.check import RoutedShape
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident.kernels import _backend
from sglang_mm_resident.kernels._silu_fp8 import routed
from sglang_mm_resident.kernels._silu_fp8.spec import GROUP_SIZES, Quantised

_MODULE = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe"
_MODIFIERS = ("gemm1_alpha", "gemm1_limit", "swiglu_limit")


@dataclass
class _Relay:
    first_scales: torch.Tensor | None
    group_size: int
    unsorted: routed.Routing
    sorted: routed.Routing
    quantised: Quantised | None = None


def seams() -> list[Seam]:
    options = ("use_fp8_w8a8", "block_shape", "a1_scale", "a2_scale", "activation", "is_gated")
    uses = (*options, *_MODIFIERS, "filter_expert", "hooks")
    return [
        Seam(f"{_MODULE}._fused_moe_kernel_sequence", _sequence, uses),
        Seam(f"{_MODULE}.invoke_fused_moe_kernel", _product, ("A", "C", "A_scale", "c_sorted")),
    ]


def plan_for(layer: Any, dtype: torch.dtype) -> RoutedShape | str | None:
    """None unless the layer has FP8 experts on this runner."""
    # compressed-tensors keeps in a scheme what other formats keep in their method.
    method = getattr(layer, "scheme", None) or layer.quant_method
    runner = getattr(method, "runner", None)
    if not (runner and runner.runner_backend.is_triton()):
        return None
    if not (layer.w13_weight.is_floating_point() and layer.w13_weight.itemsize == 1):
        return None
    options = vars(runner.config) | {
        "gemm1_limit": runner.config.gemm1_clamp_limit,
        "block_shape": getattr(method, "weight_block_size", None),
        "w2_block_shape": getattr(method, "w2_weight_block_size", None),
    }
    return _plan(layer.w13_weight, dtype, options)


def _plan(w1: torch.Tensor, dtype: torch.dtype, options: Mapping[str, Any]) -> RoutedShape | str:
    block = options.get("w2_block_shape") or options["block_shape"]
    if not _backend.uses_triton(w1):
        return "no_triton"
    if not block or w1.dtype != routed.CODE_DTYPE or options.get("a2_scale") is not None:
        return "not_blocks"
    if block[1] not in GROUP_SIZES or w1.shape[1] % (2 * block[1]):
        return "group_size"
    modified = any(options.get(name) is not None for name in _MODIFIERS)
    if modified or options["activation"] != "silu" or not options["is_gated"]:
        return "activation"
    if options.get("hooks") is not None:
        return "lora"
    if is_batch_invariant_mode_enabled():
        return "deterministic"
    return RoutedShape(w1.device, dtype, w1.shape[1] // 2, block[1])


def _sequence(
    original: Callable[..., torch.Tensor],
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    *args: Any,
    **options: Any,
) -> torch.Tensor:
    # Dynamo comes here only from the runner's unfused entry, and would guard on the counters.
    ours = not torch.compiler.is_compiling() and options["use_fp8_w8a8"] and STATE.of(Checked).on
    if ours and (shape := STATE.of(Checked).admit(_plan(w1, hidden_states.dtype, options))):
        _, _, topk_ids, sources, experts, length, config, *_ = args
        local = topk_ids.int().contiguous() if options["filter_expert"] else None
        by_expert = routed.Routing(
            experts, config["BLOCK_SIZE_M"], sources, length, topk_ids.numel()
        )
        relay = _Relay(options["a1_scale"], shape.group_size, routed.Routing(local), by_expert)
        # Not gated, SGLang's activation is one torch call, on no elements.
        options |= {"a1_scale": relay, "a2_scale": relay, "is_gated": False}
    return original(hidden_states, w1, *args, **options)


def _product(
    original: Callable[..., None],
    A: torch.Tensor,
    B: torch.Tensor,
    bias: torch.Tensor | None,
    C: torch.Tensor,
    A_scale: Any,
    *args: Any,
    **options: Any,
) -> None:
    if not isinstance(relay := A_scale, _Relay):
        original(A, B, bias, C, A_scale, *args, **options)
    elif relay.quantised is None:
        original(A, B, bias, C, relay.first_scales, *args, **options)
        relay.quantised = routed.empty_outputs(C, relay.group_size)
        routed.launch(C, relay.sorted if options["c_sorted"] else relay.unsorted, *relay.quantised)
        C.set_()  # type: ignore[call-overload]
    else:
        codes, scales = relay.quantised
        original(codes, B, bias, C, scales, *args, **options)
