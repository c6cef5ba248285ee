"""Qwen3.5's linear attention in plain torch, in the place of SGLang's GPU kernels.

SGLang still chooses every state slot and snapshot, so its bookkeeping runs as it does on a GPU.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from sglang.kernels.ops.attention.fla.chunk_delta_h import CHUNK_SIZE
from sglang.srt.layers.attention import hybrid_linear_attn_backend
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.models import qwen3_5
from torch import Tensor
from torch.nn import functional


def _requests(starts: Tensor, slots: Tensor) -> Iterator[tuple[int, int, int, int]]:
    """Each one's row in the batch, its state's slot, and the bounds of its tokens."""
    for row, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        yield row, int(slots[row]), start, end


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, **call: Any) -> Tensor:
    """`x` is (channels, tokens). A state is the inputs that came just before."""
    states, out = call["conv_states"], torch.zeros_like(x)
    for row, slot, start, end in _requests(call["query_start_loc"], call["cache_indices"]):
        if not call["has_initial_state"][row]:
            states[slot] = 0
        window = torch.cat([states[slot].to(x.dtype), x[:, start:end]], dim=1)
        states[slot] = window[:, end - start :]
        out[:, start:end] = functional.conv1d(window, weight[:, None], bias, groups=len(x))
    return functional.silu(out)


def _convolve_one(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, _: str, **call: Any
) -> Tensor:
    return _convolve(
        *(x.T, weight, bias),
        conv_states=states,
        query_start_loc=torch.arange(len(x) + 1),
        cache_indices=call["conv_state_indices"],
        has_initial_state=[True] * len(x),
    ).T.contiguous()


def _gates(log_rate: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    log_decay = -log_rate.float().exp() * functional.softplus(a.float() + bias)
    return log_decay[None], b.float().sigmoid()[None]


def _unit(heads: Tensor, count: int) -> Tensor:
    heads = heads.float().repeat_interleave(count // heads.shape[-2], dim=-2)
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _extend(
    _: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **call: Any
) -> tuple[Tensor, None, Tensor]:
    """The gated delta rule, a token at a time. A state is (heads, value lanes, key lanes).

    The last result holds the state before each chunk of each request, for the prefix cache.
    """
    states, snapshots, out = call["ssm_states"], [], torch.zeros_like(v)
    queries, keys = _unit(q[0], v.shape[2]) * q.shape[-1] ** -0.5, _unit(k[0], v.shape[2])
    for _row, slot, start, end in _requests(call["query_start_loc"], call["cache_indices"]):
        state = states[slot].to(torch.float32, copy=True)
        for token in range(start, end):
            if (token - start) % CHUNK_SIZE == 0:
                snapshots.append(state.clone())
            state *= g[0, token].exp()[:, None, None]
            surprise = v[0, token, :, :, None] - state @ keys[token, :, :, None]
            state.addcmul_(beta[0, token, :, None, None] * surprise, keys[token, :, None])
            out[0, token] = (state @ queries[token, :, :, None])[..., 0]
        states[slot] = state
    return out, None, torch.stack(snapshots)[None]


def _decode(
    kernel: Any, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **call: Any
) -> Tensor:
    return _extend(kernel, q, k, v, *_gates(call["A_log"], a, b, call["dt_bias"]), **call)[0]


def _snapshot(
    conv: Tensor, ssm: Tensor, slots: Tensor, wanted: Tensor, targets: Tensor, rows: int, **_: Any
) -> None:
    """Of every layer at once."""
    chosen = wanted[:rows].nonzero()[:, 0]
    for states in (conv, ssm):
        states[:, targets[chosen]] = states[:, slots[chosen]]


def _gated(x: Tensor, gate: Tensor, inplace: bool) -> Tensor:
    return x * gate.reshape(x.shape).sigmoid()


def install() -> None:
    gdn_backend.causal_conv1d_fn, gdn_backend.causal_conv1d_update = _convolve, _convolve_one
    gdn_backend.fused_gdn_gating = _gates
    TritonGDNKernel.extend, TritonGDNKernel.decode = _extend, _decode
    TritonGDNKernel.supports_packed_decode = TritonGDNKernel.supports_track_state_snapshot = False
    hybrid_linear_attn_backend.track_mamba_states_all_layers = _snapshot
    qwen3_5.fused_sigmoid_mul = _gated
    qwen3_5._GDN_FUSED_QKVZBA_RATIOS = ()  # so that the model splits its projections in torch
