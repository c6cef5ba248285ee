"""Fuses the q/k norm and the KV write into the rotation, in Qwen2's and Qwen3's attention."""

import logging
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_prefill_graph_scope

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.rotary import check as rotary_check
from sglang_mm_resident._srt.rotary import fusion_rules as rules
from sglang_mm_resident._srt.rotary import hooks as rotary
from sglang_mm_resident._srt.rotary.check import Variant
from sglang_mm_resident._switches import FUSE_KV, FUSE_NORM, Switch
from sglang_mm_resident.kernels._mrope.op import Rotation

logger = logging.getLogger(__name__)

_NORM_CALLS = status.Counter("rotary.fused_norm_calls", "Eager MRoPE calls with the q/k norm")
_KV_CALLS = status.Counter("rotary.fused_kv_calls", "Eager MRoPE calls with the KV write")
_WRITING_MODES = (ForwardMode.DECODE, ForwardMode.EXTEND, ForwardMode.MIXED)


class FusedLayer:
    """One attention layer's state, and the `forward` that stands in for the layer's own."""

    def __init__(self, layer: Any, norm: bool, pool: Any) -> None:
        """With no `pool`, the attention backend writes k and v."""
        self.layer, self.norm, self.pool = layer, norm, pool
        epsilon = {"norm_eps": layer.q_norm.variance_epsilon} if norm else {}
        self.rotate = Rotation(**rotary.layout_of(layer.rotary_emb), **epsilon)

    def forward(
        self, positions: torch.Tensor, hidden_states: Any, forward_batch: Any
    ) -> torch.Tensor:
        layer = self.layer
        if isinstance(hidden_states, torch.Tensor) and not len(hidden_states):
            return type(layer).forward(layer, positions, hidden_states, forward_batch)
        # Looked up at each call: LoRA swaps the projections, and offloading the weights.
        qkv, _ = layer.qkv_proj(hidden_states)
        q, k, v = qkv.split([layer.q_size, layer.kv_size, layer.kv_size], dim=-1)
        fused = {}
        if self.norm:
            fused = {"q_norm_weight": layer.q_norm.weight, "k_norm_weight": layer.k_norm.weight}
            rotary.count(_NORM_CALLS)
        writes = self.pool is not None and _can_write(self.pool, v, forward_batch)
        if writes:
            fused |= {"v": v, "slots": forward_batch.out_cache_loc, **self.buffers()}
            rotary.count(_KV_CALLS)
        self.rotate(q, k, positions, layer.rotary_emb.cos_sin_cache, **fused)
        rotary.count()
        output, _ = layer.o_proj(layer.attn(q, k, v, forward_batch, save_kv_cache=not writes))
        return output

    def buffers(self) -> dict[str, torch.Tensor]:
        # These getters wait for a HiCache load of the layer.
        return {
            "key_buffer": self.pool.get_key_buffer(self.layer.attn.layer_id),
            "value_buffer": self.pool.get_value_buffer(self.layer.attn.layer_id),
        }


def is_fused(layer: Any) -> bool:
    return isinstance(getattr(layer.forward, "__self__", None), FusedLayer)


def _can_write(pool: Any, v: torch.Tensor, forward_batch: Any) -> bool:
    # A prefill graph pads the batch, and only SGLang's attention wrapper knows its real length.
    if torch.compiler.is_compiling() or is_in_prefill_graph_scope():
        return False
    slots = forward_batch.out_cache_loc
    return (
        forward_batch.forward_mode in _WRITING_MODES
        and get_token_to_kv_pool() is pool
        and v.dtype == pool.dtype
        and slots is not None
        and slots.shape == v.shape[:1]
    )


def prepare(runner: Any) -> None:
    """Runs after `rotary.prepare`. Checks, and so compiles, each fused variant before its use."""
    _NORM_CALLS.add(0)
    _KV_CALLS.add(0)
    layers = list(rotary.attention_layers(runner.model))
    for layer in layers:
        if is_fused(layer):  # runners may share a model
            del layer.forward
    section = rotary.section_of(runner)
    # Where stock rotates, `rotary.prepare` has already logged it.
    ours = bool(status.facts[f"{section}.enabled"])
    reason = None if ours else "stock code rotates q and k"
    reason = reason or rotary.first(rules.why_not_layer(layer, runner.device) for layer in layers)

    norm_reason = reason or rotary.first(map(rules.why_not_norm, layers))
    has_norm = any(map(rules.has_norm, layers))
    norm = _decide(f"{section}.fused_norm", FUSE_NORM, norm_reason, log=ours and has_norm)
    if FUSE_KV.on:
        reason = reason or rotary.first(rules.why_not_kv(runner, layer, norm) for layer in layers)
    writes = _decide(f"{section}.fused_kv", FUSE_KV, reason, log=ours)
    if norm or writes:
        _fuse(runner, layers, norm, runner.token_to_kv_pool if writes else None)


def _decide(fact: str, switch: Switch, reason: str | None, log: bool) -> bool:
    status.facts[fact] = fused = switch.on and reason is None
    if switch.on and reason:
        status.facts[f"{fact}_reason"] = reason
        if log:
            logger.info("mm_resident: %s has no effect: %s", switch.variable, reason)
    return fused


def _fuse(runner: Any, layers: list[Any], norm: bool, pool: Any) -> None:
    variants = {layer: _variant(runner, layer, norm) for layer in layers}
    for variant in dict.fromkeys(variants.values()):
        # A fused layer never calls its rotary module, so have that cast its table now.
        rotary.dispatch_once(variant)
        cache, layout = variant.rotary.cos_sin_cache, rotary.layout_of(variant.rotary)
        if norm:
            rotary_check.check(variant, cache, layout, FUSE_NORM)
        if pool is not None:
            rotary_check.check(replace(variant, writes_kv=True), cache, layout, FUSE_KV)
    for layer, variant in variants.items():
        fused = FusedLayer(layer, norm, pool)
        if pool is not None:
            layout = rotary.layout_of(variant.rotary)
            rotary_check.warm(replace(variant, writes_kv=True), layout, fused.buffers())
        layer.forward = fused.forward


def _variant(runner: Any, layer: Any, norm: bool) -> Variant:
    dtypes = (layer.q_norm.weight.dtype, layer.k_norm.weight.dtype) if norm else ()
    return replace(rotary.variant_of(runner, layer), norm_dtypes=dtypes)
