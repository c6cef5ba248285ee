"""When steps are not mixed. Each function gives the reason, or None."""

from typing import Any

import torch
from sglang.srt.arg_groups import overrides
from sglang.srt.model_executor.cuda_graph_config import Backend

from sglang_mm_resident._families import FAMILIES
from sglang_mm_resident._features import NEEDS_SGLANG_1, opt_in
from sglang_mm_resident._srt import flags
from sglang_mm_resident._switches import MIXED

_CONFLICTING_FLAGS = (
    *("dllm_algorithm", "enable_deterministic_inference", "enable_two_batch_overlap"),
    *("enable_prefill_cp", "enable_layernorm_sp", "enable_pdmux", "enable_hisparse"),
    *("enable_kv_cache_sharding", "enable_unified_memory", "enable_mis"),
    *("training_free_loop", "is_embedding"),
)
# Any of these says that the user has tuned prefill.
_PREFILL_FLAGS = (
    *("chunked_prefill_size", "enable_mixed_chunk", "cuda_graph_config"),
    *("cuda_graph_backend_prefill", "cuda_graph_bs_prefill", "cuda_graph_max_bs_prefill"),
    *("disable_prefill_cuda_graph", "enable_prefill_delayer"),
)
_UNMEASURED_FLAGS = (
    *("speculative_algorithm", "enable_lora", "lora_paths", "enable_hierarchical_cache"),
    "cpu_offload_gb",
)
_TESTED_BACKENDS = ("fa3", "flashinfer", "triton")


def has_linear_layers(model: Any) -> bool:
    return hasattr(model.hf_text_config, "linear_num_value_heads")


def why_not(server_args: Any) -> str | None:
    if not MIXED.on:
        return f"{MIXED.variable} is off"
    config, model = overrides.resolving_view(server_args), overrides.model_config_of(server_args)
    if (family := FAMILIES.get(name := model.hf_config.model_type)) is None:
        return f"{name} is not one of our model families"
    # In 0.5.23 a mixed step may corrupt the linear layers' cached states.
    if (family.needs_sglang_1 or has_linear_layers(model)) and not flags.is_sglang_1(config):
        return f"on {name} it {NEEDS_SGLANG_1}"
    if reason := flags.first_set(config, _CONFLICTING_FLAGS):
        return reason
    for name in ("pp_size", "attn_dp_size", "dcp_size"):
        if flags.value(config, name) > 1:
            return f"{flags.spelt(name)} is above 1"
    if config.moe_a2a_backend != "none":
        return "--moe-a2a-backend is set"
    if config.disaggregation_mode != "null":
        return "prefill and decode run on separate nodes"
    if config.chunked_prefill_size <= 0:
        return "chunked prefill is off"
    if not MIXED.asked_for and (cause := _why_not_by_default(server_args, config)):
        return f"{cause}, so {opt_in(MIXED)}"
    return None


def has_graphs(config: Any) -> bool:
    """Whatever made SGLang give up decode graphs rules out prefill graphs too."""
    return config.device == "cuda" and config.cuda_graph_config.decode.backend != Backend.DISABLED


def _why_not_by_default(server_args: Any, config: Any) -> str | None:
    if not has_graphs(config):
        return "the server has no CUDA graphs"
    if torch.version.hip:
        return "it has not run on ROCm"
    if (backend := overrides.attention_backends_of(config)[0]) not in _TESTED_BACKENDS:
        return f"it has not run with the {backend} attention backend"
    # The record itself still holds what the user typed.
    if server_args.prefill_decode_interval is not None:
        return "--prefill-decode-interval is set"
    return flags.first_set(server_args, (*_PREFILL_FLAGS, *_UNMEASURED_FLAGS))


def why_not_resolved(server_args: Any) -> str | None:
    """A worker follows what the launcher decided."""
    if any(source == MIXED.variable for source, _ in server_args._resolved_overrides):
        return None
    return why_not(server_args) or "the arguments were resolved before our plugin was loaded"
