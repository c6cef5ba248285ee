"""When a server gets no mixed steps, shared prefixes or runs. A rule gives the reason, or None."""

from typing import Any

import msgspec
import torch
from sglang.srt.arg_groups import overrides
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.utils import is_blackwell

from sglang_mm_resident._excuses import Excuse
from sglang_mm_resident._families import FAMILIES
from sglang_mm_resident._srt import flags, known
from sglang_mm_resident._switches import ATTENTION, MIXED, RUNS, SHARED, Switch

BACKEND_FLAGS = ["prefill_attention_backend", "decode_attention_backend"]
_TESTED_BACKENDS = ("fa3", "flashinfer", "triton", known.OUR_BACKEND)
_NEUTRAL = (1, "none", "null")  # a size, a backend or a mode that is not in use
_UNSHARED_FLAGS = ("disable_radix_cache", "enable_deterministic_inference", "dllm_algorithm")
_OTHER_ATTENTION_FLAGS = ("speculative_algorithm", "enable_torch_compile")
_CACHE_DTYPES = ("auto", "fp8_e4m3", "fp8_e5m2")
_TOO_LATE = "the arguments were resolved before our plugin was loaded"


def has_linear_layers(model: Any) -> bool:
    return hasattr(model.hf_text_config, "linear_num_value_heads")


def has_graphs(config: Any) -> bool:
    """Whatever made SGLang give up decode graphs rules out prefill graphs too."""
    return config.device == "cuda" and config.cuda_graph_config.decode.backend != Backend.DISABLED


def prefill_graph_backend(config: Any, model: Any) -> str:
    if not has_graphs(config):
        return Backend.DISABLED
    backend = overrides.attention_backends_of(config)[0]
    flash = backend == "fa3" and config.tp_size == 1 and config.kv_cache_dtype == "auto"
    captures = flash or backend == known.OUR_BACKEND
    whole = captures and not (has_linear_layers(model) or config.speculative_algorithm)
    # SGLang's own choice is a graph that runs attention from Python, if the model allows one.
    return Backend.FULL if whole else config.cuda_graph_config.prefill.backend


def why_not_mixed(server_args: Any) -> str | None:
    config, model = overrides.resolving_view(server_args), overrides.model_config_of(server_args)
    if MIXED.on and (reason := _other_family(model)):
        return reason
    if reason := _why_off(MIXED, config) or _stock_flag(server_args):
        return reason
    if config.chunked_prefill_size <= 0:
        return "chunked prefill is off"
    if envs.SGLANG_ENABLE_POST_CAPTURE_KV_SIZING.get():
        return "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING has planned the graphs' sizes"
    if MIXED.asked_for:
        return None
    cause = _why_untried(config, overrides.attention_backends_of(config)[0])
    cause = cause or _first_set(server_args, [*known.PREFILL_FLAGS, *known.UNMEASURED_FLAGS])
    graphless = prefill_graph_backend(config, model) == Backend.DISABLED
    if not cause and graphless and not config.speculative_algorithm:  # whose pieces are large
        cause = "without a prefill graph it is slower than stock"
    return cause and Excuse.OPT_IN(cause, MIXED.variable)


def why_not_mixed_resolved(server_args: Any) -> str | None:
    """A worker follows what the launcher decided."""
    return None if _declared(server_args, MIXED) else why_not_mixed(server_args) or _TOO_LATE


def why_not_attention(server_args: Any) -> str | None:
    config, model = overrides.resolving_view(server_args), overrides.model_config_of(server_args)
    if reason := _why_off(ATTENTION, config) or _stock_flag(server_args):
        return reason
    from sglang.srt.layers.attention.qsa.config import is_qwen_qsa  # 0.5.23 lacks it

    if torch.version.hip:
        return "it has not run on ROCm"
    if config.kv_cache_dtype not in _CACHE_DTYPES:
        return f"the KV cache is {config.kv_cache_dtype}"
    if envs.SGLANG_ENABLE_METADATA_GLUE_GRAPH.get():
        return "SGLANG_ENABLE_METADATA_GLUE_GRAPH would freeze which rows share"
    if is_qwen_qsa(model.hf_config):
        return "the model's attention is sparse"
    if has_linear_layers(model) and is_blackwell():
        return "on Blackwell, SGLang pairs linear layers only with its own attention"
    reason = _first_set(server_args, BACKEND_FLAGS)
    if (reason := reason or flags.first_set(config, _OTHER_ATTENTION_FLAGS)) or ATTENTION.asked_for:
        return reason
    cause = _other_family(model) or _why_untried(config, config.attention_backend)
    return cause and Excuse.OPT_IN(cause, ATTENTION.variable)


def why_not_attention_resolved(server_args: Any) -> str | None:
    if _declared(server_args, ATTENTION):
        return None
    return why_not_attention(server_args) or _TOO_LATE


def why_not_shared(config: Any) -> str | None:
    if reason := _why_off(SHARED, config):
        return reason
    if config.pp_size > 1:
        return "--pp-size is above 1"
    return flags.first_set(config, _UNSHARED_FLAGS)


def why_no_read_once(server_args: Any) -> str | None:
    reason = why_not_attention_resolved(server_args)
    return reason and f"it needs our attention: {reason}"


def why_no_runs(server_args: Any) -> str | None:
    config = overrides.resolving_view(server_args)
    if reason := _why_off(RUNS, config) or _stock_flag(server_args):
        return reason
    if reason := _first_set(server_args, [*known.UNMEASURED_FLAGS, *known.SINGLE_STEP_FLAGS]):
        return reason
    model = overrides.model_config_of(server_args)
    if model.is_encoder_decoder or not model.is_generation:
        return "the model is no plain decoder"
    buffered = config.disable_radix_cache or config.mamba_radix_cache_strategy == "extra_buffer"
    if has_linear_layers(model) and not buffered:
        return "--mamba-radix-cache-strategy is not extra_buffer"
    backend = overrides.attention_backends_of(config)[1]
    if backend not in (*_TESTED_BACKENDS, "torch_native"):
        return f"it has not run with the {backend} attention backend"
    cause = None if RUNS.asked_for else _why_untried(config, backend)
    return cause and Excuse.OPT_IN(cause, RUNS.variable)


def why_no_runs_loaded(runner: Any) -> str | None:
    ours = runner.model_config.hf_config.model_type in FAMILIES
    caches = ("MHATokenToKVPool", *(["HybridLinearKVPool"] if ours else []))
    if (cache := type(runner.token_to_kv_pool).__name__) not in caches:
        return f"the model's cache is a {cache}"
    if hasattr(runner.model, "prepare_for_forward") or runner.ngram_embedding_manager.enabled:
        return "the model needs the host before each step"
    return None


def _other_family(model: Any) -> str | None:
    name = model.hf_config.model_type
    return None if name in FAMILIES else Excuse.OTHER_FAMILY(name)


def _declared(server_args: Any, switch: Switch) -> bool:
    return any(source == switch.variable for source, _ in server_args._resolved_overrides)


def _why_off(switch: Switch, config: Any) -> str | None:
    if not switch.on:
        return f"{switch.variable} is off"
    return None if flags.is_sglang_1(config) else Excuse.NEEDS_SGLANG_1("it")


def _why_untried(config: Any, backend: str) -> str | None:
    if not has_graphs(config):
        return "the server has no CUDA graphs"
    if torch.version.hip:
        return "it has not run on ROCm"
    if backend not in _TESTED_BACKENDS:
        return f"it has not run with the {backend} attention backend"
    return None


def _stock_flag(server_args: Any) -> str | None:
    """By its resolved value, since SGLang may have turned it on."""
    config, unknown = overrides.resolving_view(server_args), known.unknown_flags(server_args)
    for flag in server_args.__struct_fields__:
        if known.matches(flag, known.STOCK_FLAGS):
            value = getattr(config, flag)
            if value is True or (value and value not in _NEUTRAL):
                return f"{flags.spelt(flag)} is set"
    return _first_set(server_args, unknown)


def _first_set(server_args: Any, patterns: list[str]) -> str | None:
    """The record itself holds what the user typed."""
    for field in msgspec.structs.fields(server_args):
        if (
            known.matches(field.name, patterns)
            and getattr(server_args, field.name) != field.default
        ):
            return f"{flags.spelt(field.name)} is set"
    return None
