"""A mixed step's linear layer with its decode rows split off, against SGLang's chunks alone."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import fused_recurrent
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend, GDNKernelDispatcher
from sglang.srt.layers.attention.linear.gdn_prefill_graph import GDNPrefillGraphMetadata
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.utils import LinearAttnKernelBackend
from sglang.srt.plugins.hook_registry import HookRegistry

from sglang_mm_resident._engine.pace import Pace
from sglang_mm_resident._engine.runner import Runner, Visit
from sglang_mm_resident._srt import seams
from sglang_mm_resident._srt.front import cpu_linear_attention
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps import recurrent

TOKENS, ROWS, SIZE = 80, 6, 64
WIDTH = 4 * SIZE  # one head each of q and k, and two of v
PROMPTS, STATES = [3, 70], [5, 1, 7, 2, 4]


@pytest.fixture
def runner(monkeypatch, device):
    for owner, name in (
        (GDNPrefillGraphMetadata, "fill"),
        (GDNAttnBackend, "_forward_extend_in_graph"),
    ):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())
    monkeypatch.setattr(STATE, "_parts", {})
    if device.type == "cpu":  # the interpreter runs the decode kernels, but not the chunked ones
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        monkeypatch.setattr(gdn_backend, "MAX_FUSED_QKV_SPLIT_DIM", 0)
        monkeypatch.setattr(TritonGDNKernel, "extend", cpu_linear_attention._extend)
        monkeypatch.setattr(fused_recurrent, "exp", lambda x: tl.exp(x))
    seams.install(recurrent.seams())
    seams.require(recurrent.seams())
    return STATE.put(Runner())


def step(runner, device):
    """Returns the tokens that went through chunks, and then the output and every state."""
    seeded = torch.Generator().manual_seed(0)

    def draw(*shape, dtype=torch.float16):
        return torch.randn(shape, generator=seeded).to(device, dtype)

    layer = SimpleNamespace(layer_id=0, conv_weights=draw(WIDTH, 4), bias=None, activation="silu")
    vars(layer).update(A_log=draw(2).float() - 3, dt_bias=draw(2), q_dim=SIZE, k_dim=SIZE)
    vars(layer).update(num_q_heads=1, num_k_heads=1, num_v_heads=2, v_dim=2 * SIZE)
    vars(layer).update(head_q_dim=SIZE, head_k_dim=SIZE, head_v_dim=SIZE)
    cache = SimpleNamespace(conv=[draw(8, WIDTH, 3)], temporal=draw(8, 2, SIZE, SIZE).float())
    backend, triton = object.__new__(GDNAttnBackend), LinearAttnKernelBackend.TRITON
    backend.kernel_dispatcher = GDNKernelDispatcher(triton, triton, triton)
    backend.state_layer_cache = lambda _: cache
    tables = backend.prefill_graph_metadata = GDNPrefillGraphMetadata.allocate(
        num_tokens=TOKENS,
        max_seqs_cap=ROWS,
        track=False,
        cache_index_dtype=torch.int32,
        device=device,
    )

    def forward(new, states, mixed_rows):
        states = torch.tensor(states, dtype=torch.int32, device=device)
        inputs = {"mixed_qkv": draw(TOKENS, WIDTH), "a": draw(TOKENS, 2), "b": draw(TOKENS, 2)}
        with runner.launching(Visit(mixed_rows=mixed_rows)):
            tables.fill(
                extend_seq_lens=new,
                cache_indices=states,
                extend_prefix_lens=states,
                track_rows=None,
            )
            return backend._forward_extend_in_graph(layer=layer, **inputs)

    forward([2], [0], 0)  # as at its capture
    out = forward([*PROMPTS, 1, 1, 1], STATES, 3)
    return int(tables.num_logical_tokens), out, cache.conv[0], cache.temporal


def test_decode_rows_leave_the_chunks_and_get_the_same_output_and_states(runner, device):
    chunked, *right = step(runner, device)
    runner.pace = Pace(TOKENS, 0)
    chunked_now, *got = step(runner, device)
    assert (chunked, chunked_now) == (sum(PROMPTS) + 3, sum(PROMPTS))
    torch.testing.assert_close(got, right, atol=0.01, rtol=0.01)
