"""In a mixed step's graph, linear layers take the decode rows through their decode kernels.

SGLang would pad each row to a chunk of 64 tokens. The chunked kernels now get only the prompts,
which leave most of the GPU idle, so the decode rows run beside them on a second stream.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE

_NO_STATE = -1  # the decode kernels give such a row zeros


class DecodeRows:
    """Where a step's decode rows lie, for the graph of one size."""

    def __init__(self, tables: Any) -> None:
        device = tables.cache_indices.device
        self.states = torch.full_like(tables.cache_indices, _NO_STATE)
        self._ranks = torch.arange(len(self.states), device=device)
        self.tokens, self._size = self._ranks.clone(), tables.num_tokens
        self.captured = False  # some of SGLang's graphs use those tables with other kernels

    def load(self, first_token: int, states: torch.Tensor) -> None:
        """Spare rows add their zeros to distinct tokens, so that none waits for another."""
        torch.remainder(self._ranks + first_token, self._size, out=self.tokens)
        self.states.fill_(_NO_STATE)[: len(states)] = states


class _Graphs(dict[int, DecodeRows]):
    """By their tokens."""


@functools.cache
def _second_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()


def seams() -> list[Seam]:
    linear = "sglang.srt.layers.attention.linear"
    tables = f"{linear}.gdn_prefill_graph.GDNPrefillGraphMetadata"
    layer = f"{linear}.gdn_backend.GDNAttnBackend._forward_extend_in_graph"
    return [
        Seam(f"{tables}.fill", _list_prompts, uses=("extend_seq_lens", "cache_indices")),
        Seam(layer, _forward, uses=("layer", "mixed_qkv", "a", "b")),
    ]


def _list_prompts(
    original: Callable[..., None],
    tables: Any,
    *,
    extend_seq_lens: list[int],
    cache_indices: torch.Tensor,
    **more: Any,
) -> None:
    """The decode rows come last. SGLang saves none of their states in a mixed step."""
    runner, graphs, count = STATE[Runner], STATE.of(_Graphs), len(extend_seq_lens)
    if runner.pace and runner.pace.mixes and tables.num_tokens not in graphs:
        graphs[tables.num_tokens] = DecodeRows(tables)
    if (rows := graphs.get(tables.num_tokens)) and rows.captured:
        extend_seq_lens = extend_seq_lens[: count - runner.visit.mixed_rows]
        rows.load(sum(extend_seq_lens), cache_indices[len(extend_seq_lens) : count])
    original(tables, extend_seq_lens=extend_seq_lens, cache_indices=cache_indices, **more)


def _forward(
    original: Callable[..., torch.Tensor], backend: Any, *, layer: Any, **inputs: torch.Tensor
) -> torch.Tensor:
    if (rows := STATE.of(_Graphs).get(backend.prefill_graph_metadata.num_tokens)) is None:
        return original(backend, layer=layer, **inputs)
    streams, rows.captured = torch.get_device_module(rows.states.device), True
    main, beside = streams.current_stream(), _second_stream(rows.states.device)
    beside.wait_stream(main)
    with streams.stream(beside):
        given = {name: each.index_select(0, rows.tokens) for name, each in inputs.items()}
        decoded = _decode(backend, layer, rows.states, **given)
    out = original(backend, layer=layer, **inputs)  # zero past the prompts
    main.wait_stream(beside)
    return out.index_add_(1, rows.tokens, decoded)


def _decode(
    backend: Any, layer: Any, states: torch.Tensor, mixed_qkv: torch.Tensor, **gates: torch.Tensor
) -> torch.Tensor:
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update

    cache = backend.state_layer_cache(layer.layer_id)
    filters = layer.conv_weights, layer.bias, layer.activation
    return backend.kernel_dispatcher.extend_kernel.packed_decode(
        causal_conv1d_update(mixed_qkv, cache.conv[0], *filters, conv_state_indices=states),
        **gates,
        A_log=layer.A_log,
        dt_bias=layer.dt_bias,
        scale=layer.head_k_dim**-0.5,
        ssm_states=cache.temporal,
        cache_indices=states,
        num_v_heads=layer.num_v_heads,
        head_v_dim=layer.head_v_dim,
    )
