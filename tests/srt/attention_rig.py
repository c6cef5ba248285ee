"""SGLang's own attention layers, KV pool and backend, wired together with no server."""

import contextlib
import inspect
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.rotary_embedding import base, factory, mrope
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.cuda_graph_config import CudaGraphConfig
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models import utils as model_utils
from sglang.srt.models.glm4 import Glm4Attention
from sglang.srt.models.glm4_moe import Glm4MoeAttention
from sglang.srt.models.llama import LlamaAttention
from sglang.srt.models.qwen2 import Qwen2Attention
from sglang.srt.models.qwen3 import Qwen3Attention
from sglang.srt.models.qwen3_moe import Qwen3MoeAttention
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context, get_parallel
from transformers import Qwen3MoeConfig

from sglang_mm_resident import _switches
from sglang_mm_resident._srt import rotary, seams, status
from sglang_mm_resident._srt.rotary import check as rotary_check
from sglang_mm_resident._srt.state import STATE

HEAD, Q_HEADS, K_HEADS, HIDDEN, SLOTS = 64, 4, 2, 256, 16
_QWEN3 = {"rms_norm_eps": 0.05}  # large, so that a wrong one shows
# The class, its sections and what else it is given.
FAMILIES = {
    "qwen2": (Qwen2Attention, [12, 10, 10], {}),
    "qwen3": (Qwen3Attention, [12, 10, 10], _QWEN3),
    "qwen3-moe": (Qwen3MoeAttention, [12, 10, 10], _QWEN3 | {"config": Qwen3MoeConfig()}),
    "glm4v": (Glm4Attention, [4, 6, 6], {}),
    "glm-ocr": (Glm4Attention, [8, 12, 12], {"partial_rotary_factor": 1.0, "bias": False}),
    "glm4v-moe": (Glm4MoeAttention, [4, 6, 6], {}),
    "glm4v-moe with a norm": (Glm4MoeAttention, [4, 6, 6], _QWEN3 | {"use_qk_norm": True}),
    "paddleocr-vl": (LlamaAttention, [8, 12, 12], {"config": SimpleNamespace(head_dim=HEAD)}),
}
_ONE_RANK = dict(tp_size=1, tp_rank=0, attn_tp_size=1, attn_tp_rank=0, tp_group=None)


@pytest.fixture(scope="module", autouse=True)
def hooked():
    """Installs the rotary hooks for one test module."""
    with pytest.MonkeyPatch.context() as patch:
        for switch in (_switches.ROTARY, _switches.FUSE_NORM, _switches.FUSE_KV):
            patch.delenv(switch.variable, raising=False)
        for seam in rotary.seams():
            *_, owner, method = seam.target.split(".")
            owner = getattr(mrope, owner)
            patch.setattr(owner, method, inspect.unwrap(getattr(owner, method)))
        patch.setattr(HookRegistry, "_hooks", defaultdict(list))
        patch.setattr(HookRegistry, "_patched", set())
        # With no platform chosen, SGLang's rotary modules would import vLLM.
        patch.setattr(base, "_is_cpu", not torch.cuda.is_available())
        # SGLang's CUDA norms take only half precision, so fp32 gets its plain-torch one.
        patch.setattr(
            model_utils, "can_use_fused_inplace_qknorm", lambda _, dtype: dtype.itemsize == 2, False
        )
        seams.install(rotary.seams())
        yield


@pytest.fixture(autouse=True)
def fresh_worker(monkeypatch):
    monkeypatch.setattr(status, "counts", defaultdict(int))
    monkeypatch.setattr(status, "facts", {})
    monkeypatch.setattr(STATE, "_parts", {})
    status.log_once.cache_clear()
    with (
        get_context().override_server_args(cuda_graph_config=CudaGraphConfig()),
        get_parallel().override(**_ONE_RANK),
        torch.no_grad(),
    ):
        yield


def make_layer(family, device, dtype=torch.float32):
    kind, sections, options = FAMILIES[family]
    rope = {"rope_type": "default", "mrope_section": sections}
    rope["mrope_interleaved"] = family.startswith("qwen3")
    options = options | dict(rope_theta=100.0, rope_scaling=rope, max_position_embeddings=64)
    options |= {} if kind is LlamaAttention else {"head_dim": HEAD}
    with pytest.MonkeyPatch.context() as patch, device:
        patch.setattr(factory, "_ROPE_DICT", {})  # or layers would share one rotary module
        layer = kind(hidden_size=HIDDEN, num_heads=Q_HEADS, num_kv_heads=K_HEADS, **options)
    layer.to(dtype)
    if hasattr(layer, "q_norm") and dtype == torch.float32:
        for norm in (layer.q_norm, layer.k_norm):
            norm._forward_method = norm.forward_native
    random = torch.Generator().manual_seed(0)
    for name, weight in layer.named_parameters():
        noise = torch.randn(weight.shape, generator=random)
        weight.copy_(1 + noise / 4 if "norm" in name else noise / HIDDEN**0.5)
    return layer


class Rig:
    """One layer, with the attributes of a ModelRunner that SGLang's backend and we read."""

    is_draft_worker = False
    runner_ids = None
    prefill_attention_backend_str = decode_attention_backend_str = "torch_native"

    def __init__(self, family, device, dtype=torch.float32, **pool_options):
        self.device, self.dtype = device.type, dtype
        self.model = self.layer = make_layer(family, device, dtype)
        self.model_config = SimpleNamespace(model_is_mrope=True)
        shape = dict(size=SLOTS - 1, page_size=1, head_num=K_HEADS, head_dim=HEAD, layer_num=1)
        self.token_to_kv_pool = MHATokenToKVPool(
            **shape | {"dtype": dtype} | pool_options, device=self.device, enable_memory_saver=False
        )
        # Row 0 pads; requests 1 and 2 own scattered slots.
        table = torch.tensor([[0] * 4, [9, 3, 15, 6], [1, 12, 7, 4]], device=device)
        self.req_to_token_pool = SimpleNamespace(req_to_token=table)
        self.backend = TorchNativeAttnBackend(self)

    def prepared(self, check=False):
        with pytest.MonkeyPatch.context() as patch:
            if not check:  # it takes seconds in the interpreter, and has tests of its own
                patch.setattr(rotary_check, "INTEGERS", ())
            rotary.prepare(self)
        return self

    def on_stock(self):
        self.model_config.model_is_mrope = False
        return self.prepared()

    def kv(self):
        return torch.stack(self.token_to_kv_pool.get_kv_buffer(0))

    def inputs(self, mode=ForwardMode.DECODE):
        """A prefill of 3 and 2 tokens, or the decode step after it."""
        table = self.req_to_token_pool.req_to_token
        decode = mode.is_decode()
        lengths = table.new_tensor([4, 3] if decode else [3, 2])
        slots = table[[1, 2], [3, 2]] if decode else torch.cat([table[1, :3], table[2, :2]])
        random = torch.Generator().manual_seed(len(slots))
        positions = torch.randint(64, (3, len(slots)), generator=random).to(self.device)
        hidden = torch.randn(len(slots), HIDDEN, generator=random).to(self.device, self.dtype)
        batch = ForwardBatch(
            forward_mode=mode,
            batch_size=2,
            input_ids=torch.zeros_like(slots),
            req_pool_indices=table.new_tensor([1, 2]),
            seq_lens=lengths,
            seq_lens_sum=int(lengths.sum()),
            out_cache_loc=slots,
            extend_prefix_lens=0 * lengths,
            extend_seq_lens=lengths,
        )
        return {"positions": positions, "hidden_states": hidden, "forward_batch": batch}

    @contextlib.contextmanager
    def serving(self):
        with forward_context(ForwardContext(self.backend)):
            yield

    def prefill_and_decode(self):
        with self.serving():
            steps = (ForwardMode.EXTEND, ForwardMode.DECODE)
            return torch.cat([self.layer(**self.inputs(mode)) for mode in steps])


def assert_same_results(ours, stock):
    """Outputs and KV contents, to fp32's rounding."""
    close = dict(rtol=0, atol=5e-6)
    torch.testing.assert_close(ours.prefill_and_decode(), stock.prefill_and_decode(), **close)
    torch.testing.assert_close(ours.kv(), stock.kv(), **close)
    assert ours.kv().flatten(2).any(2).sum() == 2 * 7


def reported():
    return status.snapshot(0)["rotary"]
