"""When a fusion is refused. Each function gives the reason, or None if the fusion is safe."""

from importlib.metadata import version
from typing import Any

from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.rotary_embedding.mrope import MRotaryEmbedding, YaRNScalingMRotaryEmbedding
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.runtime_context import get_exec, get_observability, get_parallel

from sglang_mm_resident import _switches
from sglang_mm_resident._errors import SUPPORTED_SGLANG
from sglang_mm_resident._srt.rotary import rules as rotary_rules

# By name, so that no model is imported. Their subclasses do more in `forward`.
_LAYERS = (
    "sglang.srt.models.qwen2.Qwen2Attention",
    "sglang.srt.models.qwen3.Qwen3Attention",
    "sglang.srt.models.qwen3_moe.Qwen3MoeAttention",
)
# These do nothing under `save_kv_cache` but copy k and v to rows `out_cache_loc` of the pool.
_BACKENDS = ("fa3", "flashinfer", "triton", "torch_native")


def has_norm(layer: Any) -> bool:
    return hasattr(layer, "q_norm")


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
    if reason := rotary_rules.why_not_decode(layer, device):
        return reason
    if get_exec().deterministic.enable_deterministic_inference:
        return "--enable-deterministic-inference is set"
    if get_exec().overlap.enable_two_batch_overlap:
        return "--enable-two-batch-overlap runs the layer in parts"
    if get_observability().forward_hooks or get_observability().debug_tensor_dump_output_folder:
        return "forward hooks or tensor dumps would miss the fused modules"
    return None


def why_not_norm(layer: Any) -> str | None:
    if not has_norm(layer):
        return "the model has no q/k norm"
    if get_exec().kernel.enable_fused_qk_norm_rope is False:
        return "--no-enable-fused-qk-norm-rope is set"
    plain = all(
        type(norm) is RMSNorm
        and norm.has_weight
        and norm.hidden_size == layer.head_dim
        and norm.variance_epsilon == layer.q_norm.variance_epsilon
        and not (norm.cast_x_before_out_mul or norm.variance_size_override)
        for norm in (layer.q_norm, layer.k_norm)
    )
    return None if plain else "the q/k norm is not a plain RMSNorm"


def why_not_kv(runner: Any, layer: Any, fused_norm: bool) -> str | None:
    pool, attention = runner.token_to_kv_pool, layer.attn
    if has_norm(layer) and not fused_norm:
        return f"this model also needs the norm fusion ({_switches.FUSE_NORM.variable})"
    if runner.is_draft_worker:
        return "a draft model keeps its own cache locations"
    if type(pool) is not MHATokenToKVPool or pool.kv_cache_layout != "nhd":
        return "the KV pool is not a plain MHATokenToKVPool in NHD layout"
    if pool.is_quantized_kv_cache or not pool.dtype == pool.store_dtype == runner.dtype:
        return f"the KV cache is not stored as {runner.dtype}"
    if attention.k_scale is not None or attention.v_scale is not None:
        return "the checkpoint has KV scales"
    for backend in (runner.prefill_attention_backend_str, runner.decode_attention_backend_str):
        if backend not in _BACKENDS:
            return f"the attention backend {backend} is not one of {', '.join(_BACKENDS)}"
    if get_parallel().attn_cp_size > 1 or get_parallel().dcp_enabled:
        return "context parallelism shares the KV cache among ranks"
    if get_exec().graph.enable_torch_compile:
        return "--enable-torch-compile might copy the KV cache to mutate it"
    return None
