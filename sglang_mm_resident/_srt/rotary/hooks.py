"""Runs our MRoPE kernel wherever SGLang would run its own Triton or plain-torch rotation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.rotary_embedding.mrope import MRotaryEmbedding

from sglang_mm_resident._srt import selfcheck, status
from sglang_mm_resident._srt.rotary.check import LayerShape, layout_of
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._switches import ROTARY
from sglang_mm_resident.kernels._mrope.op import apply_mrope

KERNEL_CALLS = status.Counter("rotary.kernel_calls", "Eager calls of our MRoPE kernel")
_STOCK_CALLS = status.Counter("rotary.stock_calls", "Eager MRoPE calls left to stock code")
_REASONS = status.Reasons(
    "rotary",
    "a rotary call",
    arguments="its arguments are not a plain q and k",
    strides="q or k cannot be rotated in place",
    unchecked="its head counts or dtype were not checked at start-up",
)

Rotated = tuple[torch.Tensor, torch.Tensor]


@dataclass
class _Adoption:
    rotate: Callable[..., None]
    # Each (q width, k width, dtype) that passed the start-up check.
    checked: set[tuple[Any, ...]] = field(default_factory=set)
    # Set for the one call that finds out whether this device reaches our hook.
    probing: bool = False


class _Adopted(dict[MRotaryEmbedding, _Adoption]):
    """The rotary modules that our kernel serves. A draft may share its target's."""


def seams() -> list[Seam]:
    hooks = {
        "MRotaryEmbedding.forward_native": _rotate,
        "MRotaryEmbedding.forward_triton": _cast_cache_and_rotate,
        "Ernie4_5_VLRotaryEmbedding.forward_native": _rotate,
        "Ernie4_5_VLRotaryEmbedding.forward_cuda": _cast_cache_and_rotate,
    }
    module, uses = MRotaryEmbedding.__module__, ("positions", "query", "key")
    return [Seam(f"{module}.{name}", hook, uses) for name, hook in hooks.items() if ROTARY.on]


def adopt(runner: Any, layers: list[Any]) -> str | None:
    """Takes over the layers' rotary modules, or says why this device never reaches our hooks."""
    adopted = STATE.of(_Adopted)
    for shape in dict.fromkeys(LayerShape.of(runner, layer) for layer in layers):
        rotary, table = shape.rotary, shape.rotary.cos_sin_cache
        adoption = adopted.setdefault(rotary, _Adoption(partial(apply_mrope, **layout_of(rotary))))
        adoption.checked.add((*shape.widths[:2], shape.dtype))
        reached = probe(shape)
        # That call may have cast the table. Undo it: some models read it themselves, in fp32.
        cast, rotary.cos_sin_cache = rotary.cos_sin_cache, table
        if not reached:
            del adopted[rotary]
            return f"SGLang has its own kernel for {runner.device}"
        for each in {table.dtype: table, cast.dtype: cast}.values():
            shape.check(each, ROTARY)
    return None


def probe(shape: LayerShape) -> bool:
    """Whether a call of the adopted module reaches our hook. On CUDA, it also casts the table."""
    row = torch.zeros(1, sum(shape.widths), dtype=shape.dtype, device=shape.device)
    q, k, _ = row.split(shape.widths, dim=-1)
    adoption = STATE.of(_Adopted)[shape.rotary]
    adoption.probing = True
    with selfcheck.checking("MRoPE", ROTARY, shape), torch.no_grad():
        shape.rotary(row.new_zeros((3, 1), dtype=torch.int64), q, k)
    reached, adoption.probing = not adoption.probing, False
    return reached


def _rotate(
    original: Callable[..., Rotated],
    rotary: MRotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Rotated:
    if not torch.compiler.is_compiling() and (adoption := STATE.of(_Adopted).get(rotary)):
        cause = _why_not(adoption, query, key, *args, *kwargs.values())
        if cause is None:
            adoption.rotate(query.flatten(1), key.flatten(1), positions, rotary.cos_sin_cache)
            KERNEL_CALLS.add(not adoption.probing)
            adoption.probing = False
            return query, key
        _STOCK_CALLS.add()
        _REASONS.add(cause)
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


def _why_not(adoption: _Adoption, query: torch.Tensor, key: Any, *extras: Any) -> str | None:
    if key is None or key is query or any(extra is not None for extra in extras):
        return "arguments"
    if not (_has_dense_rows(query) and _has_dense_rows(key)):
        return "strides"
    widths = query.shape[1:].numel(), key.shape[1:].numel()
    return None if (*widths, query.dtype) in adoption.checked else "unchecked"


def _has_dense_rows(x: torch.Tensor) -> bool:
    if x.ndim not in (2, 3) or x.stride(-1) != 1:
        return False
    return x.ndim == 2 or x.shape[1] == 1 or x.stride(1) == x.shape[2]
