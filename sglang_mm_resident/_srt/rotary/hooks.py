"""Runs our MRoPE kernel wherever SGLang would run its own Triton or plain-torch rotation."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.layers.rotary_embedding.mrope import Ernie4_5_VLRotaryEmbedding, MRotaryEmbedding
from sglang.srt.runtime_context import get_exec

from sglang_mm_resident import _switches
from sglang_mm_resident._srt import selfcheck, status
from sglang_mm_resident._srt.rotary import check as rotary_check
from sglang_mm_resident._srt.rotary import rules
from sglang_mm_resident._srt.rotary.check import Variant
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident.kernels._mrope.op import Rotation

logger = logging.getLogger(__name__)

_MODULE = "sglang.srt.layers.rotary_embedding.mrope"
_KERNEL_CALLS = status.Counter("rotary.kernel_calls", "Eager calls of our MRoPE kernel")
_STOCK_CALLS = status.Counter("rotary.stock_calls", "Eager MRoPE calls left to stock code")

Rotated = tuple[torch.Tensor, torch.Tensor]


@dataclass
class Adoption:
    """Our state for one rotary module. It is an attribute there, where Dynamo can trace it."""

    rotate: Rotation | None = None
    # Each (q width, k width, dtype) that passed the start-up check. With none, stock rotates.
    checked: frozenset[tuple[Any, ...]] = frozenset()
    # Set for the one call that finds out whether this device reaches our hook.
    probing: bool = False
    # The table that compiled graphs capture. See `_hold_table`.
    compiled_table: torch.Tensor | None = None


def seams() -> list[Seam]:
    if not _switches.ROTARY.on:
        return []
    hooks = {
        "MRotaryEmbedding.forward_native": _rotate,
        "MRotaryEmbedding.forward_triton": _cast_cache_and_rotate,
        "Ernie4_5_VLRotaryEmbedding.forward_native": _rotate,
        "Ernie4_5_VLRotaryEmbedding.forward_cuda": _cast_cache_and_rotate,
    }
    uses = ("positions", "query", "key")
    return [Seam(f"{_MODULE}.{method}", hook, uses) for method, hook in hooks.items()]


def layout_of(rotary: MRotaryEmbedding) -> dict[str, Any]:
    """`apply_mrope`'s keyword arguments for this module."""
    layout = None
    if isinstance(rotary, Ernie4_5_VLRotaryEmbedding):
        layout = "ernie"
    elif rotary.mrope_interleaved and rotary.mrope_interleaved_glm:
        layout = "glm"
    return {
        "head_size": rotary.head_size,
        "sections": rotary.mrope_section,
        "interleaved": layout is None and bool(rotary.mrope_interleaved),
        "neox": rotary.is_neox_style,
        "layout": layout,
    }


def count(counter: status.Counter = _KERNEL_CALLS) -> None:
    """Dynamo would guard on a counter, and so recompile at every call."""
    if not torch.compiler.is_compiling():
        counter.add()


def _rotate(
    original: Callable[..., Rotated],
    rotary: MRotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Rotated:
    adoption = getattr(rotary, "mm_resident", None)
    checked = adoption and adoption.checked
    if rotary.mrope_section and (checked is None or len(checked)):
        cause = rules.why_not_call(query, key, (*args, *kwargs.values()), checked)
        if cause is None:
            q, k = (query, key) if query.ndim == 2 else (query.flatten(1), key.flatten(1))
            rotate = (adoption and adoption.rotate) or Rotation(**layout_of(rotary))
            rotate(q, k, positions, rotary.cos_sin_cache)
            if adoption and adoption.probing:
                adoption.probing = False
            else:
                count()
            return query, key
        if not torch.compiler.is_compiling():
            _STOCK_CALLS.add()
            rules.CALL_REASONS.add(cause)
    return original(rotary, positions, query, key, *args, **kwargs)


def _cast_cache_and_rotate(
    original: Callable[..., Rotated],
    rotary: MRotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Rotated:
    # As stock does. Casting frees the old table, so it must come before a graph captures one.
    rotary._match_cos_sin_cache_dtype(query)
    return _rotate(original, rotary, positions, query, *args, **kwargs)


def section_of(runner: Any) -> str:
    """Where this runner's facts go in /server_info."""
    return "rotary.draft" if runner.is_draft_worker else "rotary"


def prepare(runner: Any) -> None:
    """Checks, and so compiles, the kernel for every attention layer's shape."""
    _KERNEL_CALLS.add(0)
    _STOCK_CALLS.add(0)
    for module in runner.model.modules():
        if isinstance(module, MRotaryEmbedding):
            vars(module).setdefault("mm_resident", Adoption())  # a draft may share the module
            _hold_table(module)
    layers = list(attention_layers(runner.model))
    reason = rules.why_not_model(runner, layers) or _adopt(runner, layers)
    section = section_of(runner)
    status.facts[f"{section}.enabled"] = reason is None
    if reason := reason or first(rules.why_not_decode(layer, runner.device) for layer in layers):
        status.facts[f"{section}.reason"] = reason
        if runner.model_config.model_is_mrope:
            logger.info("mm_resident: stock code rotates q and k: %s", reason)


def _hold_table(rotary: MRotaryEmbedding) -> None:
    """Under torch.compile, graphs capture the fp32 table, as the plain-torch route casts nothing.

    The first eager call then replaces it with a cast copy. Unless we hold on to it, its memory is
    reused while the graphs still read it. That holds whoever rotates.
    """
    if get_exec().graph.enable_torch_compile and rotary.mm_resident.compiled_table is None:
        rotary.mm_resident.compiled_table = rotary.cos_sin_cache


def attention_layers(model: torch.nn.Module) -> Iterator[Any]:
    for layer in model.modules():
        rotary, attention = getattr(layer, "rotary_emb", None), getattr(layer, "attn", None)
        if isinstance(rotary, MRotaryEmbedding) and isinstance(attention, RadixAttention):
            yield layer


def variant_of(runner: Any, layer: Any) -> Variant:
    heads = layer.attn.tp_q_head_num, layer.attn.tp_k_head_num
    return Variant(layer.rotary_emb, *heads, runner.dtype, torch.device(runner.device))


def first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _adopt(runner: Any, layers: list[Any]) -> str | None:
    """Takes over the layers' rotary modules, or says why this device never reaches our hooks."""
    for variant in dict.fromkeys(variant_of(runner, layer) for layer in layers):
        rotary = variant.rotary
        checked, cache = rotary.mm_resident.checked, rotary.cos_sin_cache
        rotary.mm_resident.checked |= {(*variant.widths[:2], variant.dtype)}
        rotary.mm_resident.rotate = Rotation(**layout_of(rotary))
        reached = dispatch_once(variant)
        # That call may have cast the table. Undo it: some models read it themselves, in fp32.
        cast, rotary.cos_sin_cache = rotary.cos_sin_cache, cache
        if not reached:
            rotary.mm_resident.checked = checked
            return f"SGLang has its own kernel for {runner.device}"
        for table in {cache.dtype: cache, cast.dtype: cast}.values():
            rotary_check.check(variant, table, layout_of(rotary), _switches.ROTARY)
    return None


def dispatch_once(variant: Variant) -> bool:
    """Whether a call of the module reaches our hook. On CUDA, it also casts the cache."""
    row = torch.zeros(1, sum(variant.widths), dtype=variant.dtype, device=variant.device)
    q, k, _ = row.split(variant.widths, dim=-1)
    adoption = variant.rotary.mm_resident
    adoption.probing = True
    with selfcheck.checking("MRoPE", _switches.ROTARY, variant), torch.no_grad():
        variant.rotary(row.new_zeros((3, 1), dtype=torch.int64), q, k)
    reached, adoption.probing = not adoption.probing, False
    return reached
