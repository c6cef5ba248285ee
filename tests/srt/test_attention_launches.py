"""Counts what a layer launches in a decode step, from the qkv projection to attention."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from sglang_mm_resident._switches import FUSE_KV
from sglang_mm_resident.kernels import _backend
from sglang_mm_resident.kernels._mrope import op as mrope_op
from tests.srt.attention_rig import FAMILIES, Rig, fresh_worker, hooked  # noqa: F401

OURS, STOCK_ROTARY = "mrope_kernel", "_triton_mrope_forward_fused"
# On CUDA this is one kernel of SGLang's, which neither counter would see.
KV_WRITE = ["index_put_"] * 2


class Launches(TorchDispatchMode):
    """Records each Triton launch, and each torch op that does more than view or allocate."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names = []

        def recording(kernel, grid):
            # Not run: the interpreter lacks the inline assembly of one of stock's kernels.
            return lambda *_, **__: self.names.append(kernel.fn.__name__)

        monkeypatch.setattr(KernelInterface, "__getitem__", recording)
        monkeypatch.setattr(_backend, "INTERPRETING", True)  # so that no launch goes round Triton
        # Any dispatch mode would select the custom op, and hide what the wrapper does.
        monkeypatch.setattr(mrope_op, "_is_traced", lambda tensor: False)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not op.is_view and "empty" not in name:
            self.names.append(name)
        return op(*args, **kwargs or {})


@pytest.fixture
def launches(monkeypatch):
    def count(rig):
        recorder, found = Launches(monkeypatch), []
        rope = rig.layer.rotary_emb
        rope._forward_method = rope.forward_cuda
        rig.layer.qkv_proj.register_forward_hook(lambda *_: recorder.names.clear())
        rig.backend._run_sdpa_forward_decode = lambda *_, **__: found.extend(recorder.names)
        if rig.device == "cuda":
            monkeypatch.setattr("sglang.srt.mem_cache.memory_pool._is_cuda", False)
        with rig.serving(), recorder:
            rig.layer(**rig.inputs())
        return found

    return count


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fused_path_is_one_launch(family, device, launches):
    assert launches(Rig(family, device, torch.bfloat16).prepared()) == [OURS]


def test_with_the_kv_write_off_only_that_follows(device, launches, monkeypatch):
    family = "qwen3"
    monkeypatch.setenv(FUSE_KV.variable, "0")
    assert launches(Rig(family, device, torch.bfloat16).prepared()) == [OURS, *KV_WRITE]


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_stock_norms_then_rotates_then_writes(family, device, launches):
    *norm, rotation, write_k, write_v = launches(Rig(family, device, torch.bfloat16).on_stock())
    assert [rotation, write_k, write_v] == [STOCK_ROTARY, *KV_WRITE]
    if device.type == "cpu":
        assert norm.count("rsqrt") == (0 if family == "qwen2" else 2)


def test_stocks_own_fusion_still_writes_apart(device, launches, monkeypatch):
    """--enable-fused-qk-norm-rope sets this attribute on CUDA, in the version that has it."""
    rig = Rig("qwen3", device, torch.bfloat16)
    if hasattr(rig.layer, "use_table_qk_norm_rope"):
        rig.layer.use_table_qk_norm_rope = True
        rig.prepared()
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # its wrapper asserts this
        assert launches(rig) == ["_table_qk_norm_rope_kernel", *KV_WRITE]
    else:
        assert launches(rig.prepared()) == [OURS]
