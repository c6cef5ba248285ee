"""Puts the shared kernel in place of a backend's own, for the decode rows that share.

The backend still writes k and v and builds the page table. It can be imported only where it
runs, so its seam is installed once the worker has chosen it.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.model_executor.runner_utils.capture_mode import get_capture_attention_variant

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._engine.sharing import Groups, Rule, Split
from sglang_mm_resident._srt import flags, status
from sglang_mm_resident._srt.known import OUR_BACKEND
from sglang_mm_resident._srt.seams import Seam, install, require
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps import check, counters, graphs, layers, mixed_graphs
from sglang_mm_resident._srt.steps.backend import backend_of
from sglang_mm_resident.kernels._shared_attention import op
from sglang_mm_resident.kernels._shared_attention.plan import Tiling

_CONFLICTING_FLAGS = (
    *("speculative_algorithm", "enable_torch_compile", "disable_cuda_graph_padding"),
    *("enable_two_batch_overlap", "enable_hisparse", "enable_unified_memory"),
    *("enable_kv_cache_sharding", "enable_prefill_cp", "training_free_loop"),
)
# What a layer must not read again, on a GPU. bench/kernels/shared.py measures it.
_LEAST_BYTES = 64 * 2**20
_LEAST_SHARE = 1 / 3


def prepare(ours: Runner, runner: Any, config: Any) -> None:
    found = layers.of(runner.model)
    backend = runner.decode_attention_backend_str
    reason = why_not(config, backend, runner.device) or _why_not_loaded(runner, found)
    if not status.decide("shared.decode", reason):
        return
    counters.start(counters.READ_ONCE)
    if ours.attends:  # and reads the plan itself, in any graph
        ours.groups = _groups(runner, backend_of(runner).tiling, runner.device == "cuda")
        counters.start([counters.SHARED_MIXED])
        return
    device = runner.req_to_token_pool.req_to_token.device
    tiling = op.tiling_for(*layers.shape(found[0]), device)
    flash = backend == "fa3"
    check.check(tiling, runner.page_size if flash else 1, runner.dtype, device)
    ours.groups = _groups(runner, tiling, flash)
    late = _backend_seams(flash)
    if config.enable_mixed_chunk and runner.prefill_attention_backend_str != backend:
        status.log_once(f"mixed steps read a prefix for each row: {backend} does not run them")
    elif config.enable_mixed_chunk:
        ours.split = Split(len(runner.req_to_token_pool.req_to_token), device)
        counters.start(counters.READ_ONCE_MIXED)
        if flash and config.cuda_graph_config.prefill.backend == Backend.FULL:
            late += mixed_graphs.seams()
    install(late)
    require(late)
    if flash:
        runner.decode_graph_runner_cls = graphs.sharing(runner._decode_cuda_graph_runner_cls())


def _groups(runner: Any, tiling: Tiling, on_gpu: bool) -> Groups:
    least_keys = _LEAST_BYTES // tiling.key_bytes(runner.kv_cache_dtype.itemsize) if on_gpu else 0
    device = runner.req_to_token_pool.req_to_token.device
    return Groups(tiling, Rule(least_keys, _LEAST_SHARE), device)


def why_not(config: Any, backend: str, device: str) -> str | None:
    if backend == OUR_BACKEND:
        return None
    if (backend, device) not in (("fa3", "cuda"), ("torch_native", "cpu")):
        return f"the decode attention backend is {backend}, and not fa3"
    if config.cuda_graph_config.decode.backend not in (Backend.FULL, Backend.DISABLED):
        return "decode graphs are not full ones"
    for name in ("attn_dp_size", "attn_cp_size", "dcp_size"):
        if flags.value(config, name) > 1:
            return f"{flags.spelt(name)} is above 1"
    return flags.first_set(config, _CONFLICTING_FLAGS)


def _why_not_loaded(runner: Any, found: list[Any]) -> str | None:
    if runner.decode_attention_backend_str == OUR_BACKEND:
        return None
    if runner.kv_cache_dtype != runner.dtype or runner.use_mla_backend:
        return f"the KV cache is not plain {runner.dtype}"
    return layers.why_not_plain(found)


def _backend_seams(flash: bool) -> list[Seam]:
    folder = "sglang.srt.layers.attention"
    if flash:
        method = "flashattention_backend.FlashAttentionBackend.flash_attn_with_kvcache"
        return [Seam(f"{folder}.{method}", _flash)]
    native = f"{folder}.torch_native_backend.TorchNativeAttnBackend._run_sdpa_forward"
    return [
        Seam(f"{native}_decode", _native, uses=("req_to_token", "scaling")),
        Seam(f"{native}_extend", _native_mixed, uses=("req_to_token", "scaling")),
    ]


def _flash(original: Callable[..., Any], backend: Any, *args: Any, **call: Any) -> Any:
    runner, capturing = STATE[Runner], get_capture_attention_variant() == graphs.LABEL
    if (groups := runner.groups) is None or not (runner.sharing or capturing):
        return original(backend, *args, **call)
    if call.get("return_softmax_lse") or "sinks" in call:
        counters.UNSHARED.add("call")
        return original(backend, *args, **call)
    q, out, lengths, window = call["q"], call["out"], call["cache_seqlens"], None
    if runner.shares(mixed=True) and (split := runner.split):
        slots, window = len(lengths), split.window
        prompts = {"cache_seqlens": split.keys[:slots], "cu_seqlens_q": split.starts[: slots + 1]}
        out = original(backend, *args, **call | prompts)
    elif out is None:
        out = torch.empty_like(q)
    # The backend's page table is its own copy: the scheduler rewrites req_to_token during a step.
    keys = call["k_cache"], call["v_cache"], call["page_table"], lengths
    op.shared_attention(out, q, *keys, groups.table, call["softmax_scale"], groups.tiling, window)
    return out


def _native(original: Callable[..., Any], backend: Any, *args: Any, **call: Any) -> Any:
    runner = STATE[Runner]
    if (groups := runner.groups) is None or not runner.shares(mixed=False):
        return original(backend, *args, **call)
    q, output, k, v, req_to_token, slots, lengths, *_ = args
    q = q.contiguous()
    out, keys = torch.empty_like(q), (k[:, None], v[:, None], req_to_token[slots], lengths)
    op.shared_attention(out, q, *keys, groups.table, call["scaling"], groups.tiling)
    return output.copy_(out)


def _native_mixed(original: Callable[..., Any], backend: Any, *args: Any, **call: Any) -> Any:
    runner = STATE[Runner]
    groups, split = runner.groups, runner.split
    if not (groups and split and runner.shares(mixed=True)):
        return original(backend, *args, **call)
    q, output, k, v, req_to_token, slots, lengths, cached, new, *rest = args
    prompts = (each[: int(split.window[1])] for each in (slots, lengths, cached, new))
    original(backend, q, output, k, v, req_to_token, *prompts, *rest, **call)
    keys = k[:, None], v[:, None], req_to_token[slots], lengths
    settings = groups.table, call["scaling"], groups.tiling, split.window
    op.shared_attention(output, q.contiguous(), *keys, *settings)
    return output
