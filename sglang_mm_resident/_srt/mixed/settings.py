"""Turns the switch into SGLang's own settings, once SGLang has resolved the server's limits."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups import overrides
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase

from sglang_mm_resident._switches import MIXED

logger = logging.getLogger(__name__)

_MODELS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
# SGLang sizes its chunk by the GPU. Where that is 8,192, this share holds a 720p image and the
# decode rows.
_SHARE_OF_CHUNK = 3 / 16
_GRAPH_SPACING = 64
_SMALL_GRAPHS = (8, 16, 32)
# Some of these exist in only one SGLang version.
_CONFLICTING_FLAGS = (
    *("speculative_algorithm", "dllm_algorithm", "enable_deterministic_inference"),
    *("enable_two_batch_overlap", "enable_prefill_cp", "enable_layernorm_sp", "enable_pdmux"),
    *("enable_hisparse", "enable_kv_cache_sharding", "enable_unified_memory", "enable_mis"),
    *("training_free_loop", "is_embedding"),
)
# Any of these says that the user has tuned prefill.
_PREFILL_FLAGS = (
    *("chunked_prefill_size", "enable_mixed_chunk", "prefill_decode_interval", "cuda_graph_config"),
    *("cuda_graph_backend_prefill", "cuda_graph_bs_prefill", "cuda_graph_max_bs_prefill"),
    *("disable_prefill_cuda_graph", "enable_prefill_delayer"),
)
_UNMEASURED_FLAGS = ("enable_lora", "lora_paths", "enable_hierarchical_cache", "cpu_offload_gb")
# Each slot holds a page table as long as the context.
_MOST_GRAPH_SLOTS = 512


def register() -> None:
    if MIXED.on:
        register_resolution_hook("handle_model_capability_adjustments")(_resolve)


def why_not(server_args: Any) -> str | None:
    if not MIXED.on:
        return f"{MIXED.variable} is off"
    config = overrides.resolving_view(server_args)
    if (model := overrides.model_config_of(server_args).hf_config.model_type) not in _MODELS:
        return f"the model type {model} is not one of {', '.join(_MODELS)}"
    for name in _CONFLICTING_FLAGS:
        if getattr(config, name, None):
            return f"--{name.replace('_', '-')} is set"
    for name in ("pp_size", "attn_dp_size", "dcp_size"):
        if getattr(config, name) > 1:
            return f"--{name.replace('_', '-')} is above 1"
    if config.moe_a2a_backend != "none":
        return "--moe-a2a-backend is set"
    if config.disaggregation_mode != "null":
        return "prefill and decode run on separate nodes"
    if config.chunked_prefill_size <= 0:
        return "chunked prefill is off"
    if not MIXED.asked_for and (cause := _why_not_by_default(server_args, config)):
        return f"{cause}, so it takes {MIXED.variable}=1"
    return None


def _why_not_by_default(server_args: Any, config: Any) -> str | None:
    """Unasked, it runs only in the setting where we measured a gain on every workload."""
    model = overrides.model_config_of(server_args)
    if (
        _graph_backend(config) != Backend.FULL
        or overrides.attention_backends_of(config)[1] != "fa3"
    ):
        return "the server has no CUDA graphs, or an attention backend other than fa3"
    if model.hf_config.model_type.endswith("_moe") or model.quantization:
        return "the model is quantised or has experts"
    if config.tp_size > 1 or config.page_size > 1 or config.kv_cache_dtype != "auto":
        return "--tp-size, --page-size or --kv-cache-dtype is set"
    # The record itself still holds what the user typed.
    for name in (*_PREFILL_FLAGS, *_UNMEASURED_FLAGS):
        value = getattr(server_args, name)
        if value or (name == "prefill_decode_interval" and value is not None):
            return f"--{name.replace('_', '-')} is set"
    if model.hf_config.model_type != "qwen3_vl":
        return "on this model it delays the first token of short replies under full load"
    return None


def why_not_in_worker(server_args: Any) -> str | None:
    """A worker follows what the launcher decided."""
    if any(source == MIXED.variable for source, _ in server_args._resolved_overrides):
        return None
    return why_not(server_args) or "the arguments were resolved before our plugin was loaded"


def step_tokens(server_args: Any) -> int:
    """The most tokens in a mixed step: those of the largest prefill graph."""
    config = overrides.resolving_view(server_args)
    return min(max(config.cuda_graph_config.prefill.bs), config.chunked_prefill_size)


def _resolve(server_args: Any, previous: Callable[[Any], None]) -> None:
    previous(server_args)
    if why_not(server_args):
        return  # each worker reports it
    config = overrides.resolving_view(server_args)
    locked = server_args._cuda_graph_config_locked
    given = {key for phase, key in locked if phase == Phase.PREFILL}
    ours = _prefill_graphs(config, given)
    kept = [f"the prefill graphs' {key}" for key in sorted(given & ours.keys())]
    changes = {key: value for key, value in ours.items() if key not in given}
    settings = {"cuda_graph_config": with_phase(config.cuda_graph_config, Phase.PREFILL, **changes)}
    if server_args.prefill_decode_interval is None:
        settings["prefill_decode_interval"] = 0
    else:
        kept.append("--prefill-decode-interval")
    if server_args.chunked_prefill_size is not None:
        kept.append("--chunked-prefill-size")
    overrides.declare_resolution(server_args, MIXED.variable, enable_mixed_chunk=True, **settings)
    if kept:
        logger.warning("mm_resident: mixed steps keep what you set: %s", ", ".join(kept))


def _prefill_graphs(config: Any, given: set[str]) -> dict[str, Any]:
    graphs = config.cuda_graph_config
    if "bs" in given:
        tokens = max(graphs.prefill.bs)
    elif "max_bs" in given:
        tokens = graphs.prefill.max_bs
    else:
        share = max(int(config.chunked_prefill_size * _SHARE_OF_CHUNK), 4 * _GRAPH_SPACING)
        tokens = min(share, graphs.prefill.max_bs)
    sizes = (*_SMALL_GRAPHS, *range(_GRAPH_SPACING, tokens, _GRAPH_SPACING))
    return {
        "backend": _graph_backend(config),
        "max_bs": tokens,
        "bs": [*(size for size in sizes if size < tokens), tokens],
        "full_prefill_max_req": min(graphs.decode.max_bs, _MOST_GRAPH_SLOTS),
    }


def _graph_backend(config: Any) -> str:
    # Whatever made SGLang give up decode graphs rules these out too.
    if config.device != "cuda" or config.cuda_graph_config.decode.backend == Backend.DISABLED:
        return Backend.DISABLED
    attention, _ = overrides.attention_backends_of(config)
    # A breakable graph runs each layer's attention from Python, and suits every backend.
    return Backend.FULL if attention == "fa3" else Backend.BREAKABLE
