"""Runs our MRoPE kernel wherever SGLang would run its own Triton or plain-torch rotation."""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding.mrope import Ernie4_5_VLRotaryEmbedding, MRotaryEmbedding

from sglang_mm_resident import _switches
from sglang_mm_resident._srt import rotary_check, status
from sglang_mm_resident._srt.rotary_check import Variant
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident.kernels import apply_mrope

logger = logging.getLogger(__name__)

_MODULE = "sglang.srt.layers.rotary_embedding.mrope"
# `prepare` gives each rotary module this attribute: the set of (q width, k width, dtype) that
# passed the start-up check. An empty set leaves the module to stock.
_CHECKED = "mm_resident_checked"

Rotated = tuple[torch.Tensor, torch.Tensor]


def seams() -> list[Seam]:
    if not _switches.ROTARY.on:
        return []
    hooks = {
        "MRotaryEmbedding.forward_native": _rotate,
        "MRotaryEmbedding.forward_triton": _cast_cache_and_rotate,
        "Ernie4_5_VLRotaryEmbedding.forward_native": _rotate,
        "Ernie4_5_VLRotaryEmbedding.forward_cuda": _cast_cache_and_rotate,
    }
    uses = ("positions", "query", "key")
    return [Seam(f"{_MODULE}.{method}", hook, uses) for method, hook in hooks.items()]


def layout_of(rotary: MRotaryEmbedding) -> dict[str, Any]:
    """`apply_mrope`'s keyword arguments for this module."""
    layout = None
    if isinstance(rotary, Ernie4_5_VLRotaryEmbedding):
        layout = "ernie"
    elif rotary.mrope_interleaved and rotary.mrope_interleaved_glm:
        layout = "glm"
    return {
        "head_size": rotary.head_size,
        "sections": rotary.mrope_section,
        "interleaved": layout is None and bool(rotary.mrope_interleaved),
        "neox": rotary.is_neox_style,
        "layout": layout,
    }


def count(name: str) -> None:
    """Dynamo would guard on a counter, and so recompile at every call."""
    if not torch.compiler.is_compiling():
        status.counts[name] += 1


def _rotate(
    original: Callable[..., Rotated],
    rotary: MRotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Rotated:
    if is_ours(rotary):
        cause = _why_stock_call(rotary, query, key, (*args, *kwargs.values()))
        if cause is None:
            q, k = (query, key) if query.ndim == 2 else (query.flatten(1), key.flatten(1))
            apply_mrope(q, k, positions, rotary.cos_sin_cache, **layout_of(rotary))
            count("rotary.kernel_calls")
            return query, key
        if not torch.compiler.is_compiling():
            status.counts["rotary.stock_calls"] += 1
            _warn_once(cause)
    return original(rotary, positions, query, key, *args, **kwargs)


def _cast_cache_and_rotate(
    original: Callable[..., Rotated],
    rotary: MRotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Rotated:
    # Stock's cast replaces the cache, so it must not first happen after a graph has captured it.
    rotary._match_cos_sin_cache_dtype(query)
    return _rotate(original, rotary, positions, query, *args, **kwargs)


def is_ours(rotary: MRotaryEmbedding) -> bool:
    return bool(rotary.mrope_section) and bool(getattr(rotary, _CHECKED, True))


def _why_stock_call(
    rotary: MRotaryEmbedding, query: torch.Tensor, key: Any, extras: tuple[Any, ...]
) -> str | None:
    if key is None or key is query or any(extra is not None for extra in extras):
        return "its arguments are not a plain q and k"
    if query.ndim != key.ndim or not all(_has_dense_rows(x) for x in (query, key)):
        return "q or k cannot be rotated in place"
    checked = getattr(rotary, _CHECKED, None)
    if checked and (_width(query), _width(key), query.dtype) not in checked:
        return "its head counts or dtype were not checked at start-up"
    return None


def _width(x: torch.Tensor) -> int:
    return x.shape[1] if x.ndim == 2 else x.shape[1] * x.shape[2]


def _has_dense_rows(x: torch.Tensor) -> bool:
    if x.ndim not in (2, 3) or x.stride(-1) != 1 or not _width(x):
        return False
    return x.ndim == 2 or x.shape[1] == 1 or x.stride(1) == x.shape[2]


@functools.cache
def _warn_once(cause: str) -> None:
    logger.warning("mm_resident: a rotary call runs on stock code: %s", cause)


def section_of(runner: Any) -> str:
    """Where this runner's facts go in /server_info."""
    return "rotary.draft" if runner.is_draft_worker else "rotary"


def prepare(runner: Any) -> None:
    """Checks, and so compiles, the kernel for every attention layer's shape."""
    for name in ("rotary.kernel_calls", "rotary.stock_calls"):
        status.counts.setdefault(name, 0)
    for module in runner.model.modules():
        if isinstance(module, MRotaryEmbedding):
            vars(module).setdefault(_CHECKED, frozenset())  # a draft may share its target's
    layers = list(attention_layers(runner.model))
    reason = _why_stock_model(runner, layers) or _adopt(runner, layers)
    section = section_of(runner)
    status.facts[f"{section}.enabled"] = reason is None
    if reason := reason or _decode_bypass(layers):
        status.facts[f"{section}.reason"] = reason
        if runner.model_config.model_is_mrope:
            logger.info("mm_resident: stock code rotates q and k: %s", reason)


def attention_layers(model: torch.nn.Module) -> Iterator[Any]:
    for layer in model.modules():
        rotary, attention = getattr(layer, "rotary_emb", None), getattr(layer, "attn", None)
        if isinstance(rotary, MRotaryEmbedding) and isinstance(attention, RadixAttention):
            yield layer


def variant_of(runner: Any, layer: Any) -> Variant:
    heads = layer.attn.tp_q_head_num, layer.attn.tp_k_head_num
    return Variant(layer.rotary_emb, *heads, runner.dtype, torch.device(runner.device))


def _why_stock_model(runner: Any, layers: list[Any]) -> str | None:
    if not runner.model_config.model_is_mrope:
        return "the model does not use MRoPE"
    if not _switches.ROTARY.on:
        return f"{_switches.ROTARY.variable} is off"
    if not layers or not all(layer.rotary_emb.mrope_section for layer in layers):
        return f"{type(runner.model).__name__} has its own rotary code"
    for layer in layers:
        if layer.rotary_emb._force_native:
            return "--rl-on-policy-target must match the trainer bit for bit"
        if _has_own_kernel(layer, runner.device):
            return f"{type(layer).__name__} has its own fused kernel on {runner.device}"
    return None


def _has_own_kernel(layer: Any, device: str) -> bool:
    if device == "npu":
        return hasattr(layer, "forward_prepare_npu")
    # Qwen3.5. ROCm calls itself "cuda" too.
    gated = hasattr(layer, "forward_prepare_cuda_fused") and layer.attn_output_gate
    return gated and device == "cuda" and torch.version.hip is None


def stock_decode_fusion(layer: Any) -> str | None:
    """The option under which this layer's decode steps never call its rotary module."""
    if getattr(layer, "use_fused_qk_norm_mrope", False):
        return "SGLANG_USE_AITER"
    if getattr(layer, "use_table_qk_norm_rope", False):
        return "--enable-fused-qk-norm-rope"
    return None


def _decode_bypass(layers: list[Any]) -> str | None:
    option = next(filter(None, map(stock_decode_fusion, layers)), None)
    return option and f"{option} selects SGLang's fused kernel in decode steps"


def _adopt(runner: Any, layers: list[Any]) -> str | None:
    """Takes over the layers' rotary modules, or says why this device never reaches our hooks."""
    for variant in dict.fromkeys(variant_of(runner, layer) for layer in layers):
        rotary = variant.rotary
        before = getattr(rotary, _CHECKED)
        setattr(rotary, _CHECKED, before | {(*variant.widths[:2], variant.dtype)})
        if not _reaches_us(variant):
            setattr(rotary, _CHECKED, before)
            return f"SGLang has its own kernel for {runner.device}"
        rotary_check.check(variant, layout_of(rotary), _switches.ROTARY)
    return None


def _reaches_us(variant: Variant) -> bool:
    """Goes through SGLang's own dispatch, which also gives the cache its final dtype."""
    q, k = (
        torch.zeros(1, n, dtype=variant.dtype, device=variant.device) for n in variant.widths[:2]
    )
    calls = status.counts["rotary.kernel_calls"]
    with rotary_check.blaming(_switches.ROTARY, variant), torch.no_grad():
        variant.rotary(q.new_zeros((3, 1), dtype=torch.int64), q, k)
    reached = status.counts["rotary.kernel_calls"] > calls
    status.counts["rotary.kernel_calls"] = calls
    return reached
