"""When stock code rotates, or a fusion is refused. Each rule gives the reason, or None."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.rotary_embedding.mrope import MRotaryEmbedding, YaRNScalingMRotaryEmbedding
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_observability, get_parallel

from sglang_mm_resident import _switches
from sglang_mm_resident._errors import SUPPORTED_SGLANG
from sglang_mm_resident._excuses import Excuse
from sglang_mm_resident._srt import flags, known

# By name, so that no model is imported. Their subclasses do more in `forward`.
_LAYERS = (
    "sglang.srt.models.qwen2.Qwen2Attention",
    "sglang.srt.models.qwen3.Qwen3Attention",
    "sglang.srt.models.qwen3_moe.Qwen3MoeAttention",
    "sglang.srt.models.glm4.Glm4Attention",  # GLM-4V and GLM-OCR
    "sglang.srt.models.glm4_moe.Glm4MoeAttention",
    "sglang.srt.models.llama.LlamaAttention",  # PaddleOCR-VL
)
# These do nothing under `save_kv_cache` but copy k and v to rows `out_cache_loc` of the pool,
# at any page size. Where one writes after attending, it has read only the prefix from the pool.
_BACKENDS = ("fa3", "flashinfer", "triton", "torch_native", known.OUR_BACKEND)


def first(rule: Callable[..., str | None], layers: list[Any], *more: Any) -> str | None:
    return next(filter(None, (rule(layer, *more) for layer in layers)), None)


def has_norm(layer: Any) -> bool:
    return hasattr(layer, "q_norm")


def why_not_on_this_server(model_config: Any) -> str | None:
    if not model_config.model_is_mrope:
        return Excuse.NO_MROPE()
    if not _switches.ROTARY.on:
        return f"{_switches.ROTARY.variable} is off"
    if flags.value(get_exec().graph, "enable_torch_compile"):
        return "--enable-torch-compile has Inductor fuse SGLang's own rotation"
    return None


def why_not_model(runner: Any, layers: list[Any]) -> str | None:
    if reason := why_not_on_this_server(runner.model_config):
        return reason
    if not layers or not all(layer.rotary_emb.mrope_section for layer in layers):
        return Excuse.OWN_ROTATION(type(runner.model).__name__)
    for layer in layers:
        if layer.rotary_emb._force_native:
            return "--rl-on-policy-target must match the trainer bit for bit"
        if _has_own_kernel(layer, runner.device):
            return Excuse.OWN_KERNEL(type(layer).__name__, runner.device)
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


def why_not_layer(layer: Any, device: str) -> str | None:
    """Our forward stands in for the layer's own, so we must know all that the layer's does."""
    kind = type(layer)
    if f"{kind.__module__}.{kind.__name__}" not in _LAYERS:
        return f"{kind.__name__} has no fused path"
    if (installed := version("sglang")).partition("+")[0] not in SUPPORTED_SGLANG:
        return f"SGLang {installed} is not a supported version"
    if "forward" in vars(layer) or hasattr(kind.forward, "__wrapped__"):
        return f"other code has hooked {kind.__name__}.forward"
    if type(layer.rotary_emb) not in (MRotaryEmbedding, YaRNScalingMRotaryEmbedding):
        return f"{type(layer.rotary_emb).__name__} has no fused path"
    return why_not_decode(layer, device) or why_no_fusion_on_this_server()


def why_no_fusion_on_this_server() -> str | None:
    return (
        flags.first_set(get_exec().deterministic, ["enable_deterministic_inference"])
        # This runs the layer in parts, and the next two would miss the fused modules.
        or flags.first_set(get_exec().overlap, ["enable_two_batch_overlap"])
        or flags.first_set(
            get_observability(), ["forward_hooks", "debug_tensor_dump_output_folder"]
        )
    )


def why_not_norm_on_this_server() -> str | None:
    if flags.value(get_exec().kernel, "enable_fused_qk_norm_rope") is False:
        return "--no-enable-fused-qk-norm-rope is set"
    return None


def why_not_norm(layer: Any) -> str | None:
    if not has_norm(layer):
        return "the model has no q/k norm"
    if reason := why_not_norm_on_this_server():
        return reason
    plain = all(
        type(norm) is RMSNorm
        and norm.has_weight
        and norm.hidden_size == layer.head_dim
        and norm.variance_epsilon == layer.q_norm.variance_epsilon
        and not (norm.cast_x_before_out_mul or norm.variance_size_override)
        for norm in (layer.q_norm, layer.k_norm)
    )
    return None if plain else "the q/k norm is not a plain RMSNorm"


def why_not_kv(layer: Any, runner: Any, fused_norm: bool) -> str | None:
    pool, attention = runner.token_to_kv_pool, layer.attn
    if has_norm(layer) and not fused_norm:
        return f"this model also needs the norm fusion ({_switches.FUSE_NORM.variable})"
    if runner.is_draft_worker:
        return "a draft model keeps its own cache locations"
    if type(pool) is not MHATokenToKVPool or pool.kv_cache_layout != "nhd":
        return "the KV pool is not a plain MHATokenToKVPool in NHD layout"
    if pool.is_quantized_kv_cache or not pool.dtype == pool.store_dtype == runner.dtype:
        return f"the KV cache is not stored as {runner.dtype}"
    # An FP8 model's layers have scales of 1 when its checkpoint has none.
    scales = (
        attention.k_scale_float or attention.k_scale,
        attention.v_scale_float or attention.v_scale,
    )
    if any(scale is not None and scale != 1 for scale in scales):
        return "the checkpoint has KV scales"
    return why_not_kv_on_this_server(
        runner.prefill_attention_backend_str, runner.decode_attention_backend_str
    )


def why_not_kv_on_this_server(*backends: str) -> str | None:
    for backend in backends:
        if backend not in _BACKENDS:
            return f"the attention backend {backend} is not one of {', '.join(_BACKENDS)}"
    if get_parallel().attn_cp_size > 1 or get_parallel().dcp_enabled:
        return "context parallelism shares the KV cache among ranks"
    return None
