"""Our MRoPE kernel in the language model, alone or with the q/k norm and the KV write."""

from typing import Any

from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding.mrope import MRotaryEmbedding

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.rotary import fusion, hooks, rules
from sglang_mm_resident._srt.rotary.hooks import seams
from sglang_mm_resident._switches import FUSE_KV, FUSE_NORM, Switch

__all__ = ["prepare", "seams"]


def prepare(runner: Any) -> None:
    """Checks, and so compiles, the kernel for every attention layer's shape and fusions."""
    status.zero("rotary")
    layers = [
        layer
        for layer in runner.model.modules()
        if isinstance(getattr(layer, "rotary_emb", None), MRotaryEmbedding)
        and isinstance(getattr(layer, "attn", None), RadixAttention)
    ]
    for layer in filter(fusion.is_fused, layers):  # runners may share a model
        del layer.forward

    section = "rotary.draft" if runner.is_draft_worker else "rotary"
    reason = rules.why_not_model(runner, layers) or hooks.adopt(runner, layers)
    ours = status.decide(section, reason, log=runner.model_config.model_is_mrope)
    if ours and (partly := rules.first(rules.why_not_decode, layers, runner.device)):
        status.facts[f"{section}.reason"] = partly

    reason = rules.first(rules.why_not_layer, layers, runner.device) if ours else None
    reason = reason if ours else "stock code rotates q and k"
    why = reason or rules.first(rules.why_not_norm, layers)
    norm = _decide(f"{section}.fused_norm", FUSE_NORM, why, ours and rules.has_norm(layers[0]))
    why = reason or rules.first(rules.why_not_kv, layers, runner, norm)
    writes = _decide(f"{section}.fused_kv", FUSE_KV, why, ours)
    if norm or writes:
        fusion.fuse(runner, layers, norm, runner.token_to_kv_pool if writes else None)


def _decide(fact: str, switch: Switch, reason: str | None, log: bool) -> bool:
    """As `status.decide`, under the names that /server_info has for the two fusions."""
    status.facts[fact] = fused = switch.on and reason is None
    if switch.on and reason:
        status.facts[f"{fact}_reason"] = reason
        if log:
            status.log_once(f"{switch.variable} has no effect: {reason}")
    return fused
