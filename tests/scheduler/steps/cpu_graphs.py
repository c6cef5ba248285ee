"""SGLang's real full graphs on a CPU, where only the CUDA graph itself is stood in for."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.model_executor.graph_shared_output import GraphSharedOutput
from sglang.srt.model_executor.runner import decode_cuda_graph_runner, prefill_cuda_graph_runner
from sglang.srt.runtime_context import get_exec
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from sglang_mm_resident._srt.steps.backend import StepBackend
from sglang_mm_resident.kernels._step_attention import op, tiles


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


def install(rig, patch, decode, prefill=(), slots=0):
    """Captures graphs of those sizes, which `patch` undoes. A GPU keeps its own."""
    if rig.device.type != "cpu":
        return
    with mock.patch("sglang_mm_resident._srt.steps.check.check"):
        patch.setattr(rig.runner, "attn_backend", StepBackend(rig.runner))
    patch.setattr(op, "step_attention", kernel(op.step_attention))
    patch.setattr(tiles, "cut", kernel(tiles.cut))
    with mock.patch("gc.collect"):  # SGLang's, around a capture, take longer than most tests
        if prefill:
            _capture_prefill(rig, patch, prefill, slots)
        _capture_decode(rig, patch, decode)


def _capture_prefill(rig, patch, sizes, slots):
    _configure(patch, "prefill", bs=sizes, full_prefill_max_req=slots)
    _stand_in(patch)
    runner = rig.runner
    names = "attention_layers moe_layers moe_fusions dsa_indexers mha_companion_layers"
    layers = prefill_cuda_graph_runner._resolve_transformer_layer_model(runner.model)
    for name, found in zip(names.split(), runner.get_cuda_graph_layers(layers), strict=True):
        patch.setattr(runner, name, found, raising=False)
    captured = prefill_cuda_graph_runner.PrefillCudaGraphRunner(runner)
    patch.setattr(runner, "prefill_cuda_graph_runner", captured)


def _capture_decode(rig, patch, sizes):
    _configure(patch, "decode", bs=sizes, max_bs=max(sizes))
    _stand_in(patch)
    patch.setattr(torch.cpu, "is_current_stream_capturing", lambda: False, raising=False)
    logits = GraphSharedOutput(device=rig.device, max_rows=max(sizes))
    patch.setattr(rig.runner, "graph_shared_output", logits)
    captured = decode_cuda_graph_runner.DecodeCudaGraphRunner(rig.runner)
    patch.setattr(rig.runner, "decode_cuda_graph_runner", captured)
