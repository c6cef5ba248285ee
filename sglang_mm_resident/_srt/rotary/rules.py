"""When stock code rotates. Each function gives the reason, or None if our kernel does."""

from typing import Any

import torch
from sglang.srt.runtime_context import get_exec

from sglang_mm_resident import _switches
from sglang_mm_resident._srt import status

CALL_REASONS = status.Reasons(
    "rotary",
    "a rotary call",
    arguments="its arguments are not a plain q and k",
    strides="q or k cannot be rotated in place",
    unchecked="its head counts or dtype were not checked at start-up",
)


def why_not_model(runner: Any, layers: list[Any]) -> str | None:
    if not runner.model_config.model_is_mrope:
        return "the model does not use MRoPE"
    if not _switches.ROTARY.on:
        return f"{_switches.ROTARY.variable} is off"
    if get_exec().graph.enable_torch_compile and runner.device == "cuda":
        return "--enable-torch-compile gave wrong answers with our op in its graphs"
    if not layers or not all(layer.rotary_emb.mrope_section for layer in layers):
        return f"no attention layer of {type(runner.model).__name__} uses SGLang's MRoPE module"
    for layer in layers:
        if layer.rotary_emb._force_native:
            return "--rl-on-policy-target must match the trainer bit for bit"
        if _has_own_kernel(layer, runner.device):
            return f"{type(layer).__name__} has its own fused kernel on {runner.device}"
    return None


def _has_own_kernel(layer: Any, device: str) -> bool:
    if type(layer).__name__ == "MiniMaxM3Attention":
        return True
    if device == "npu":
        return hasattr(layer, "forward_prepare_npu")
    # Qwen3.5. ROCm calls itself "cuda" too.
    gated = hasattr(layer, "forward_prepare_cuda_fused") and layer.attn_output_gate
    return gated and device == "cuda" and torch.version.hip is None


def why_not_decode(layer: Any, device: str) -> str | None:
    """Some layers call their rotary module only in a prefill."""
    if getattr(layer, "use_fused_qk_norm_mrope", False):
        chooser = "SGLANG_USE_AITER"
    elif getattr(layer, "use_table_qk_norm_rope", False):
        chooser = "--enable-fused-qk-norm-rope"
    elif device == "npu" and type(layer).__name__ == "Glm4MoeAttention":
        chooser = "Glm4MoeAttention on npu"
    else:
        return None
    return f"{chooser} selects SGLang's own fused kernel for decode steps"


def why_not_call(
    query: torch.Tensor, key: Any, extras: tuple[Any, ...], checked: frozenset[Any] | None
) -> str | None:
    if key is None or key is query or any(extra is not None for extra in extras):
        return "arguments"
    if query.ndim != key.ndim or not all(_has_dense_rows(x) for x in (query, key)):
        return "strides"
    if checked and (_width(query), _width(key), query.dtype) not in checked:
        return "unchecked"
    return None


def _width(x: torch.Tensor) -> int:
    return x.shape[1] if x.ndim == 2 else x.shape[1] * x.shape[2]


def _has_dense_rows(x: torch.Tensor) -> bool:
    if x.ndim not in (2, 3) or x.stride(-1) != 1 or not _width(x):
        return False
    return x.ndim == 2 or x.shape[1] == 1 or x.stride(1) == x.shape[2]
