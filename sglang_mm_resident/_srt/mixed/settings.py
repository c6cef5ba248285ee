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
    return None


def why_not_in_worker(server_args: Any) -> str | None:
    reason = why_not(server_args)
    if reason is None and not overrides.resolving_view(server_args).enable_mixed_chunk:
        return "the server's arguments were resolved before our plugin was loaded"
    return reason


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
    # The record itself still holds what the user typed.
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
        "full_prefill_max_req": graphs.decode.max_bs,
    }


def _graph_backend(config: Any) -> str:
    # Whatever made SGLang give up decode graphs rules these out too.
    if config.device != "cuda" or config.cuda_graph_config.decode.backend == Backend.DISABLED:
        return Backend.DISABLED
    attention, _ = overrides.attention_backends_of(config)
    # A breakable graph runs each layer's attention from Python, and suits every backend.
    return Backend.FULL if attention == "fa3" else Backend.BREAKABLE
