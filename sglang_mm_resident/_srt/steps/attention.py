"""Readies our attention backend for a worker's graphs and shared prefixes."""

from typing import Any

from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import (
    get_prefill_num_tokens_to_capture,
)

from sglang_mm_resident._engine.sharing import Groups, Rule
from sglang_mm_resident._srt.steps import counters
from sglang_mm_resident._srt.steps.backend import backend_of

# What a layer must not read again, on a GPU. bench/kernels/attention.py measures it.
_LEAST_BYTES = 64 * 2**20
_LEAST_SHARE = 1 / 3


def prepare(runner: Any, config: Any) -> None:
    counters.LONG_STEPS.add(0)
    backend, graphs = backend_of(runner), config.cuda_graph_config
    # SGLang asks the outermost backend, which wraps ours where there are linear layers.
    runner.attn_backend.can_run_prefill_cuda_graph = backend.can_run_prefill_cuda_graph
    if graphs.prefill.backend == Backend.BREAKABLE:
        sizes = get_prefill_num_tokens_to_capture(graphs.prefill.bs)
        backend.stay_in_breakable_graphs(max(sizes), graphs.decode.max_bs)


def groups(runner: Any) -> Groups:
    counters.start(counters.READ_ONCE)
    tiling, device = backend_of(runner).tiling, runner.req_to_token_pool.req_to_token.device
    least_keys = _LEAST_BYTES // tiling.key_bytes(runner.kv_cache_dtype.itemsize)
    return Groups(tiling, Rule(least_keys * (device.type == "cuda"), _LEAST_SHARE), device)
