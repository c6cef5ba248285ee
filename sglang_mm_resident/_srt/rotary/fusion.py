"""Fuses the q/k norm and the KV write into the rotation, in the attention layers that we know."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.rotary import hooks
from sglang_mm_resident._srt.rotary.check import LayerShape, layout_of
from sglang_mm_resident._switches import FUSE_KV, FUSE_NORM
from sglang_mm_resident.kernels._mrope.op import apply_mrope

_NORM_CALLS = status.Counter("rotary.fused_norm_calls", "Eager MRoPE calls with the q/k norm")
_KV_CALLS = status.Counter("rotary.fused_kv_calls", "Eager MRoPE calls with the KV write")
_WRITING_MODES = (ForwardMode.DECODE, ForwardMode.EXTEND, ForwardMode.MIXED)


class FusedLayer:
    """One attention layer's state, and the `forward` that stands in for the layer's own."""

    def __init__(self, layer: Any, norm: bool, pool: Any) -> None:
        """With no `pool`, the attention backend writes k and v."""
        self.layer, self.norm, self.pool = layer, norm, pool
        epsilon = {"norm_eps": layer.q_norm.variance_epsilon} if norm else {}
        self.rotate: Callable[..., None] = partial(
            apply_mrope, **layout_of(layer.rotary_emb) | epsilon
        )

    def forward(
        self, positions: torch.Tensor, hidden_states: Any, forward_batch: Any
    ) -> torch.Tensor:
        layer = self.layer
        # A quantising norm hands over (codes, scales).
        rows = hidden_states[0] if isinstance(hidden_states, tuple) else hidden_states
        if torch.compiler.is_compiling() or not len(rows):
            return type(layer).forward(layer, positions, hidden_states, forward_batch)
        # Looked up at each call: LoRA swaps the projections, and offloading the weights.
        qkv, _ = layer.qkv_proj(hidden_states)
        q, k, v = qkv.split([layer.q_size, layer.kv_size, layer.kv_size], dim=-1)
        fused = {}
        if self.norm:
            fused = {"q_norm_weight": layer.q_norm.weight, "k_norm_weight": layer.k_norm.weight}
            _NORM_CALLS.add()
        if writes := self._can_write(v, forward_batch):
            fused |= {"v": v, "slots": forward_batch.out_cache_loc, **self.buffers()}
            _KV_CALLS.add()
        self.rotate(q, k, positions, layer.rotary_emb.cos_sin_cache, **fused)
        hooks.KERNEL_CALLS.add()
        output, _ = layer.o_proj(layer.attn(q, k, v, forward_batch, save_kv_cache=not writes))
        return output

    def buffers(self) -> dict[str, torch.Tensor]:
        # These getters wait for a HiCache load of the layer.
        return {
            "key_buffer": self.pool.get_key_buffer(self.layer.attn.layer_id),
            "value_buffer": self.pool.get_value_buffer(self.layer.attn.layer_id),
        }

    def _can_write(self, v: torch.Tensor, forward_batch: Any) -> bool:
        """Every graph of SGLang's gives its padding rows slot 0, which the kernel never writes."""
        slots = forward_batch.out_cache_loc
        return (
            self.pool is not None
            and forward_batch.forward_mode in _WRITING_MODES
            and get_token_to_kv_pool() is self.pool
            and v.dtype == self.pool.dtype
            and slots is not None
            and slots.shape == v.shape[:1]
        )


def is_fused(layer: Any) -> bool:
    return isinstance(getattr(layer.forward, "__self__", None), FusedLayer)


def fuse(runner: Any, layers: list[Any], norm: bool, pool: Any) -> None:
    shapes = {layer: LayerShape.of(runner, layer, norm) for layer in layers}
    for shape in dict.fromkeys(shapes.values()):
        hooks.probe(shape)  # a fused layer never calls its rotary module, which casts the table
        if norm:
            shape.check(shape.rotary.cos_sin_cache, FUSE_NORM)
        if pool is not None:
            replace(shape, writes_kv=True).check(shape.rotary.cos_sin_cache, FUSE_KV)
    for layer, shape in shapes.items():
        fused = FusedLayer(layer, norm, pool)
        if pool is not None:
            replace(shape, writes_kv=True).warm(fused.buffers())
        layer.forward = fused.forward
