"""SGLang's real full graphs on a CPU, with its FlashAttention backend or with ours.

Only the two things that need a GPU are stood in for: FlashAttention's kernel, and a CUDA graph.
"""

import contextlib
import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.arg_groups import overrides
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.model_executor.graph_shared_output import GraphSharedOutput
from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
from sglang.srt.model_executor.runner import decode_cuda_graph_runner, prefill_cuda_graph_runner
from sglang.srt.runtime_context import get_exec
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.steps import attention
from sglang_mm_resident._srt.steps.mixed_graphs import SharingPrefillRunner
from sglang_mm_resident.kernels._shared_attention import op

flash_keys = []  # how many keys each call of FlashAttention read


class Graph(TorchDispatchMode):
    """Replays operations on the tensors that they were captured with, and runs no other Python."""

    capturing = None

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "a graph cannot sync"
        made = func(*args, **kwargs or {})
        if not (func.is_view or "empty" in func.__name__):
            self.calls.append((func, args, kwargs or {}, made))
        return made

    def replay(self):
        for func, args, kwargs, made in self.calls:
            for old, new in zip(tree_leaves(made), tree_leaves(func(*args, **kwargs)), strict=True):
                if torch.is_tensor(old):
                    old.copy_(new)

    @staticmethod
    @contextlib.contextmanager
    def capture(cuda_graph, **_):
        with cuda_graph, mock.patch.object(Graph, "capturing", cuda_graph):
            yield


def kernel(function):
    """A graph holds it as one launch."""

    def launch(*args, **kwargs):
        with _disable_current_modes():
            made = function(*args, **kwargs)
        if Graph.capturing:
            Graph.capturing.calls.append((function, args, kwargs, made))
        return made

    return launch


@kernel
def flash(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale, **rest):
    """Tokens of no slot get NaN, since the real one leaves them as it found them."""
    out = torch.empty_like(q) if rest.get("out") is None else rest["out"]
    out.fill_(torch.nan)
    starts, page_size = cu_seqlens_q.tolist(), k_cache.shape[1]
    slots = zip(page_table, cache_seqlens.tolist(), starts[:-1], starts[1:], strict=True)
    for pages, length, start, end in slots:
        assert 0 <= end - start <= min(length, rest["max_seqlen_q"])
        key = torch.arange(length)
        k, v = (c[pages[key // page_size], key % page_size] for c in (k_cache, v_cache))
        seen = key <= key[length - (end - start) :, None]
        heads_first = (each.transpose(0, 1) for each in (q[start:end], k, v))
        out[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, seen, scale=softmax_scale, enable_gqa=True
        ).transpose(0, 1)
    flash_keys.append(int(cache_seqlens.sum()))
    return out


def _flash_backend(runner, patch):
    with mock.patch.dict(sys.modules, sgl_kernel=mock.Mock()):
        name = "sglang.srt.layers.attention.flashattention_backend"
        module, imported = importlib.import_module(name), dict(sys.modules)
    sys.modules.update({name: each for name, each in imported.items() if name != "sgl_kernel"})

    def load(backend, _):
        backend._get_scheduler_metadata = backend._get_fa_runtime_policy = None
        backend._fa_kernels = {3: (None, flash)}

    patch.setattr(module.FlashAttentionBackend, "_init_flash_attention_functions", load)
    patch.setattr(module, "get_device_capability", lambda _: (9, 0))
    patch.setattr(module, "current_device_index", lambda: 0)
    return module.FlashAttentionBackend(runner)


def _use_flash(rig, patch, mixed):
    """Prepares sharing as a GPU's worker does."""
    runner = rig.runner
    patch.setattr(runner, "attn_backend", _flash_backend(runner, patch))
    patch.setattr(runner, "prefill_attention_backend_str", "fa3" if mixed else None)
    patch.setattr(runner, "decode_attention_backend_str", "fa3")
    patch.setattr(runner, "decode_graph_runner_cls", None, raising=False)
    for part in ("groups", "split"):
        patch.setattr(rig.ours, part, None)
    patch.setattr(status, "facts", dict(status.facts))
    patch.setattr(op, "uses_triton", lambda _: False)
    patch.setattr(op, "shared_attention", kernel(op.shared_attention))
    patch.setattr(attention, "why_not", lambda *_: None)
    attention.prepare(rig.ours, runner, overrides.resolving_view(runner.server_args))


def _stand_in(patch):
    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(torch.cpu, "graph", Graph.capture, raising=False)
    patch.setattr(torch.cpu, "graph_pool_handle", lambda: (0, 1), raising=False)
    no_stream = contextlib.nullcontext(SimpleNamespace(stream=None))
    for module in (prefill_cuda_graph_runner, decode_cuda_graph_runner):
        patch.setattr(module, "graph_capture", lambda stream: no_stream)
        patch.setattr(module, "get_or_create_global_graph_capture_stream", list)


def _configure(patch, phase, **settings):
    for name, value in {"backend": Backend.FULL, **settings}.items():
        patch.setattr(getattr(get_exec().graph.cuda_graph_config, phase), name, value)


def install(rig, patch, sizes, slots):
    """Captures FlashAttention's prefill graphs. `patch` undoes it."""
    _configure(patch, "prefill")  # so that sharing brings its own runner
    _use_flash(rig, patch, mixed=True)
    return capture_prefill(rig, patch, sizes, slots, cuda_graph_setup.PrefillCudaGraphRunner)


def capture_prefill(rig, patch, sizes, slots, kind=SharingPrefillRunner.__base__):
    _configure(patch, "prefill", bs=sizes, full_prefill_max_req=slots)
    _stand_in(patch)
    runner = rig.runner
    names = "attention_layers moe_layers moe_fusions dsa_indexers mha_companion_layers"
    layers = prefill_cuda_graph_runner._resolve_transformer_layer_model(runner.model)
    for name, found in zip(names.split(), runner.get_cuda_graph_layers(layers), strict=True):
        patch.setattr(runner, name, found, raising=False)
    captured = kind(runner)
    patch.setattr(runner, "prefill_cuda_graph_runner", captured)
    return captured


def install_decode(rig, patch, sizes):
    """Captures FlashAttention's decode graphs. `patch` undoes it."""
    _use_flash(rig, patch, mixed=False)
    patch.setattr(rig.runner.attn_backend, "max_num_pages", 512)  # its kernel is interpreted
    return capture_decode(rig, patch, sizes, rig.runner.decode_graph_runner_cls)


def capture_decode(rig, patch, sizes, kind=decode_cuda_graph_runner.DecodeCudaGraphRunner):
    _configure(patch, "decode", bs=sizes, max_bs=max(sizes))
    _stand_in(patch)
    patch.setattr(torch.cpu, "is_current_stream_capturing", lambda: False, raising=False)
    logits = GraphSharedOutput(device=rig.device, max_rows=max(sizes))
    patch.setattr(rig.runner, "graph_shared_output", logits)
    captured = kind(rig.runner)
    patch.setattr(rig.runner, "decode_cuda_graph_runner", captured)
    return captured
