"""The start-up check of the MRoPE kernel on the worker's device, against its twin on the CPU."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch

from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._switches import FUSE_KV, Switch
from sglang_mm_resident.kernels._mrope.op import apply_mrope, apply_mrope_twin

_INDEX_DTYPES = (torch.int64, torch.int32)
_CACHE_SLOTS = 6
# The last row, the padding row and an ordinary one.
_SLOTS = (_CACHE_SLOTS - 1, 0, 2)
_TOKENS = len(_SLOTS)
# Where products cancel, their fp32 error outweighs the result's own rounding step.
_FP32_ERROR = 2e-5

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Variant:
    """What selects a compiled kernel; the token count does not."""

    rotary: Any = field(repr=False)
    q_heads: int
    k_heads: int
    dtype: torch.dtype
    device: torch.device
    norm_dtypes: tuple[torch.dtype, ...] = ()
    writes_kv: bool = False

    @property
    def widths(self) -> tuple[int, ...]:
        """Of q, k and v."""
        return tuple(n * self.rotary.head_size for n in (self.q_heads, self.k_heads, self.k_heads))


def check(variant: Variant, cache: torch.Tensor, layout: dict[str, Any], switch: Switch) -> None:
    host_cache = cache.cpu()
    slot_dtypes = _INDEX_DTYPES if variant.writes_kv else (None,)
    with selfcheck.checking("MRoPE", switch, variant):
        for index_dtypes in itertools.product(_INDEX_DTYPES, slot_dtypes):
            # Stock's unfused norm hands over q and k as tensors of their own.
            for packed in (True,) if variant.norm_dtypes or variant.writes_kv else (True, False):
                expected = _inputs(variant, packed, *index_dtypes)
                actual = {name: x.to(variant.device, copy=True) for name, x in expected.items()}
                apply_mrope(**_arguments(variant, actual), cos_sin_cache=cache, **layout)
                apply_mrope_twin(
                    **_arguments(variant, expected), cos_sin_cache=host_cache, **layout
                )
                for name, right in expected.items():
                    selfcheck.require_close(name, actual[name], right, _FP32_ERROR)


def warm(variant: Variant, layout: dict[str, Any], buffers: Tensors) -> None:
    """Compiles for the real KV buffers: Triton specialises on their alignment and size too."""
    with selfcheck.checking("MRoPE", FUSE_KV, variant):
        for index_dtypes in itertools.product(_INDEX_DTYPES, repeat=2):
            inputs = _inputs(variant, True, *index_dtypes)
            inputs["slots"].zero_()  # the padding row, which is never written
            on_device = {name: x.to(variant.device) for name, x in inputs.items()} | buffers
            cache = variant.rotary.cos_sin_cache
            apply_mrope(**_arguments(variant, on_device), cos_sin_cache=cache, **layout)


def _inputs(
    variant: Variant, packed: bool, position_dtype: torch.dtype, slot_dtype: torch.dtype | None
) -> Tensors:
    seeded: dict[str, Any] = {"generator": selfcheck.generator(), "device": "cpu"}

    def normal(*shape: int, dtype: torch.dtype = variant.dtype) -> torch.Tensor:
        return torch.randn(shape, **seeded).to(dtype)

    head_size, rows = variant.rotary.head_size, len(variant.rotary.cos_sin_cache)
    tensors = {"positions": torch.randint(rows, (3, _TOKENS), dtype=position_dtype, **seeded)}
    tensors["positions"][:, 0] = rows - 1
    if packed:
        tensors["qkv"] = normal(_TOKENS, sum(variant.widths))
    else:
        tensors["q"], tensors["k"] = (normal(_TOKENS, n) for n in variant.widths[:2])
    for name, dtype in zip(("q_norm_weight", "k_norm_weight"), variant.norm_dtypes, strict=False):
        tensors[name] = normal(head_size, dtype=dtype)
    if variant.writes_kv:
        tensors["slots"] = torch.tensor(_SLOTS, dtype=slot_dtype, device="cpu")
        for name in ("key_buffer", "value_buffer"):
            tensors[name] = normal(_CACHE_SLOTS, variant.k_heads, head_size)
    return tensors


def _arguments(variant: Variant, tensors: Tensors) -> dict[str, Any]:
    arguments = dict(tensors)
    if "qkv" in arguments:
        arguments["q"], arguments["k"], v = arguments.pop("qkv").split(variant.widths, dim=-1)
        if variant.writes_kv:
            arguments["v"] = v
    return arguments
