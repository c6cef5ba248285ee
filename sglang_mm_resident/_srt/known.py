"""What we know of SGLang's flags and request fields. All else gets stock's scheduling.

A flag is a name or a pattern. A test fails when SGLang has an unclassified flag or field.
"""

import fnmatch
import operator
from typing import Any
from weakref import WeakKeyDictionary

# By this name, SGLang refuses whatever needs a particular attention backend of its own.
OUR_BACKEND = "mm_resident"

# A request that sets one of these is not cut small, mixed or put in a run. Each is given with its
# place in SGLang's `Req`.
STOCK_FIELDS = {
    "beam_width": "beam_group",
    "session_params": "session",
    "token_ids_logprob_rows": "logprob.token_ids_logprob_rows",
    "watermark": "sampling_params.watermark",
} | {
    name: name
    for name in [
        "bidir_prefix_len",
        "custom_logit_processor",
        "decision_layout",
        "input_embeds",
        "multi_item_delimiter_indices",
        "positional_embed_overrides",
        "return_hidden_states",
        "return_indexer_topk",
        "return_routed_experts",
        "return_sampling_mask",
        "token_indices_to_pool",
        "token_type_ids",
    ]
}
# With one of these, steps are neither mixed nor in runs.
STOCK_FLAGS = [
    "dllm_algorithm",
    "enable_deterministic_inference",
    "rl_on_policy_target",
    "enable_two_batch_overlap",
    "enable_prefill_cp",
    "enable_layernorm_sp",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_unified_memory",
    "enable_page_major_kv_layout",
    "enable_mis",
    "training_free_loop",
    "is_embedding",
    "disaggregation_mode",
    "enable_pd_role_switch",
    "decoupled_spec_role",
    "moe_a2a_backend",
    "elastic_ep_backend",
    "pp_size",
    "attn_dp_size",
    "attn_cp_size",
    "dcp_size",
    "dwdp_size",
    "*_dwdp_size",
    "enable_*_swa_bounded_replay",
    "enable_*megakernel",
    "enable_amd_monokernel",
    "kv_canary",
    "prefill_only_disable_kv_cache",
    "enable_dynamic_chunking",
    "enable_watermark",
    "enable_hi_engram",
    "engram_config",
    "enable_linear_replayssm*",
    "enable_return_aux_hidden_states",
    "aux_hidden_state_capture",
]
# With one of these, steps are mixed only if the switch asks. The first say that prefill is tuned.
PREFILL_FLAGS = [
    "prefill_decode_interval",
    "enable_mixed_chunk",
    "cuda_graph_config",
    "cuda_graph_backend_prefill",
    "cuda_graph_bs_prefill",
    "cuda_graph_max_bs_prefill",
    "cuda_graph_max_seq_len_prefill",
    "cuda_graph_prefill_max_context",
    "disable_prefill_cuda_graph",
    "enable_prefill_delayer",
]
# The speed of mixed steps is unmeasured with these, and they need the host at each step.
UNMEASURED_FLAGS = [
    "cpu_offload_gb",
    "offload_group_size",
    "enable_hierarchical_cache",
    "enable_lmcache",
    "enable_flexkv",
    "enable_unified_cache_external_linker",
    "radix_cache_backend",
    "enable_paged_experts",
    "kt_weight_path",
]
# These act before or after each forward, or count steps.
SINGLE_STEP_FLAGS = [
    "speculative_algorithm",
    "enable_lora",
    "lora_paths",
    "enable_return_routed_experts",
    "enable_return_indexer_topk",
    "enable_prefill_weight_versions",
    "enable_eplb",
    "expert_distribution_recorder_mode",
    "enable_forward_pass_metrics",
    "forward_hooks",
    "debug_tensor_dump_output_folder",
    "msprobe_dump_config",
    "debug_cuda_graph",
    "scheduler_recv_interval",
    "enable_int8_mamba_checkpoint",
]
# Apart from those above, no flag of these namespaces bears on a step.
HARMLESS_NAMESPACES = [
    "Device",
    "Serving",
    "Mm",
    "Observability",
    "ExecComm",
    "ExecDllm",
    "ExecOffload",
    "Lora",
    "Disagg",
    "Spec",
    "UocrDocumentConfig",
]
SAFE_FLAGS = [
    "chunked_prefill_size",
    "_*",
    "model_*",
    "load_format",
    "trust_remote_code",
    "context_length",
    "revision",
    "json_model_override_args",
    "disable_normalize_embedding",
    "inkling2_*",
    "dtype",
    "*_dtype",
    "quantiz*",
    "modelopt_*",
    "rl_quant_profile",
    "startup_weight_load_mode",
    "custom_weight_loader",
    "weight_loader_*",
    "remote_instance_*",
    "weight_cache_*",
    "engine_info_bootstrap_port",
    "modelexpress_config",
    "download_dir",
    "delete_ckpt_after_loading",
    "decrypted_*",
    "checkpoint_engine_wait_weights_before_ready",
    "enable_fp32_lm_head",
    "enable_tf32_matmul",
    "enable_memory_saver",
    "enable_*weights_cpu_backup",
    "enable_custom_logit_processor",
    "watermark_*",
    "enable_return_hidden_states",
    "return_hidden_states_mode",
    "return_aux_hidden_state_layer_ids",
    "sampling_mask_max_tokens",
    "attention_backend",
    "*_attention_backend",
    "sampling_backend",
    "grammar_backend",
    "*_gemm_*backend",
    "dsa_*",
    "dsv4_*",
    "*flashinfer_*",
    "triton_attention_*",
    "enable_lean_attention",
    "enable_*indexer",
    "enable_flashmla_prefill_token_packing",
    "enable_fused_qk_norm_rope",
    "enable_precise_embedding_interpolation",
    "mamba_*",
    "linear_attn_*",
    "disable_mamba_decode_tracking",
    "hybrid_cache_checkpoints_level",
    "enable_mamba_cache_stochastic_rounding",
    "uses_mamba_radix_cache",
    "decode_state_free_radix_default",
    "int8_mamba_ckpt_size",
    "linear_replayssm_cache_len",
    "cuda_graph_*_decode",
    "disable_decode_cuda_graph",
    "disable_cuda_graph*",
    "enable_profile_cuda_graph",
    "cuda_graph_persistence*",
    "enable_cudagraph_gc",
    "enable_torch_compile*",
    "torch_compile_max_bs",
    "moe_*",
    "deepep_*",
    "fuseep_mode",
    "ep_*",
    "eplb_*",
    "elastic_ep_*",
    "max_ep_size",
    "init_expert_location",
    "expert_*",
    "enable_fused_moe_sum_all_reduce",
    "enable_w4a4_mxfp4_megamoe",
    "enable_elastic_expert_backup",
    "mooncake_ib_device",
    "enable_waterfill",
    "*_shared_experts_fusion",
    "paged_experts_*",
    "kt_*",
    "enable_single_batch_overlap",
    "tbo_token_distribution_threshold",
    "radix_eviction_*",
    "disable_radix_cache",
    "enable_session_radix_cache",
    "hicache_*",
    "hisparse_config",
    "unified_cache_external_linker_*",
    "enable_linker_mla_dedup",
    "hi_engram_config",
    "*_config_file",
    "nccl_port",
    "dist_*",
    "gated_launch_port",
    "nnodes",
    "node_rank",
    "tp_size",
    "dp_size",
    "load_balance_method",
    "pp_*",
    "dcp_*",
    "cp_*",
    "enable_cp_*",
    "enable_dsa_cache_layer_split",
    "enable_dp_*",
    "enable_tp_lm_head_all_to_all",
    "lm_head_vp_size",
    "enable_attn_tp_input_scattered",
    "enable_*_attn_tp",
    "shared_experts_tp_size",
    "layernorm_sp_min_tokens",
    "enable_megamoe_for_layernorm_sp",
    "disable_attn_tp_gather",
    "enable_p2p_check",
    "mem_fraction_static",
    "max_running_requests*",
    "max_queued_requests",
    "max_total_tokens",
    "page_size",
    "c128_page_size",
    "max_prefill_tokens",
    "prefill_max_requests",
    "prefill_decode_interval_min_bs",
    "schedule_*",
    "shortest_prefill_aging_factor",
    "*uniboost_gamma*",
    "*priority*",
    "retraction_policy",
    "swa_*",
    "disable_hybrid_swa_memory",
    "disable_chunked_prefix_cache",
    "disable_overlap_schedule",
    "num_continuous_decode_steps",
    "max_mamba_cache_size",
    "prefill_delayer_*",
    "min_free_slots_delay",
]

_READERS = {field: operator.attrgetter(place) for field, place in STOCK_FIELDS.items()}
_FOUND: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()


def stock_field(req: Any) -> str | None:
    """The first of `STOCK_FIELDS` that the request sets."""
    try:
        return _FOUND[req]
    except KeyError:
        fields = (field for field, read in _READERS.items() if _is_set(read(req)))
        return _FOUND.setdefault(req, next(fields, None))


def _is_set(value: Any) -> bool:
    return not (value is None or value is False or (type(value) is int and value < 0))


def matches(flag: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(flag, pattern) for pattern in patterns)


def unknown_flags(server_args: Any) -> list[str]:
    known = [*STOCK_FLAGS, *PREFILL_FLAGS, *UNMEASURED_FLAGS, *SINGLE_STEP_FLAGS, *SAFE_FLAGS]
    return [
        flag
        for namespace in server_args._NAMESPACES
        if namespace.__name__ not in HARMLESS_NAMESPACES
        for flag in namespace.__struct_fields__
        if not matches(flag, known)
    ]
