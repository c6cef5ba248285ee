"""Real models' MRoPE shapes, and each implementation as a call on the same inputs."""

import functools
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from sglang_mm_resident.kernels import apply_mrope
from sglang_mm_resident.kernels._mrope.op import Rotation

from .timing import Call

HEAD_SIZE = 128
CACHE_ROWS = 32768
OURS, SGLANG, TORCH = "ours", "SGLang", "plain torch"
NORM, KV_WRITE = " + norm", " + KV write"


@dataclass(frozen=True)
class Shape:
    name: str
    q_heads: int
    k_heads: int
    sections: tuple[int, int, int]
    interleaved: bool = False
    neox: bool = True
    has_norm: bool = False

    @property
    def rotary(self) -> int:
        return 2 * sum(self.sections)

    @property
    def fusions(self) -> tuple[str, ...]:
        """What the server can add to the rotation, as suffixes of a contender's name."""
        return (NORM, NORM + KV_WRITE) if self.has_norm else (KV_WRITE,)

    @property
    def rotated_bytes(self) -> int:
        """Of one token's q and k, in bf16."""
        return 2 * (self.q_heads + self.k_heads) * self.rotary


QWEN25_7B = Shape("Qwen2.5-VL-7B", 28, 4, (16, 24, 24))
QWEN25_32B = Shape("Qwen2.5-VL-32B tp 2", 20, 4, (16, 24, 24))
QWEN3 = Shape("Qwen3-VL-8B", 32, 8, (24, 20, 20), interleaved=True, has_norm=True)
GLM = Shape("GLM-4.1V", 32, 2, (8, 12, 12), neox=False)
SHAPES = (QWEN25_7B, QWEN25_32B, QWEN3, GLM)


class Inputs:
    """One layer's tensors. As in the server, q, k and v are views of the fused projection."""

    def __init__(
        self, shape: Shape, tokens: int, device: str, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        self.shape = shape
        widths = [HEAD_SIZE * heads for heads in (shape.q_heads, shape.k_heads, shape.k_heads)]
        self.qkv = torch.randn(tokens, sum(widths), dtype=dtype, device=device)
        self.q, self.k, self.v = self.qkv.split(widths, dim=1)
        self.positions = torch.randint(CACHE_ROWS, (3, tokens), device=device)
        self.stock = _stock_layer(shape.sections, shape.interleaved, shape.neox, dtype, device)
        self.q_weight, self.k_weight = torch.rand(2, HEAD_SIZE, dtype=dtype, device=device) + 0.5
        self.keys, self.values = self.qkv.new_zeros(2, tokens + 1, widths[1])
        self.slots = 1 + torch.randperm(tokens, device=device)

    def contenders(self) -> dict[str, Call]:
        """Plain torch is SGLang's native path, and returns q and k; the rest work in place."""
        calls: dict[str, Call] = {}
        for fusion in ("", *self.shape.fusions):
            calls[OURS + fusion] = functools.partial(apply_mrope, **self.our_keywords(fusion))
            calls[SGLANG + fusion] = functools.partial(self._sglang, fusion)
        calls[TORCH] = functools.partial(self.stock.forward_native, self.positions, self.q, self.k)
        return calls

    def eager_contenders(self) -> dict[str, Call]:
        """The rotation alone, as each server calls it, and through our public function."""
        tensors = (self.q, self.k, self.positions, self.stock.cos_sin_cache)
        return {
            OURS: functools.partial(Rotation(**self._layout), *tensors),
            "apply_mrope": functools.partial(apply_mrope, *tensors, **self._layout),
            SGLANG: functools.partial(self.stock.forward_triton, self.positions, self.q, self.k),
        }

    def our_keywords(self, fusion: str) -> dict[str, Any]:
        keywords = self._layout | {"q": self.q, "k": self.k, "positions": self.positions}
        keywords["cos_sin_cache"] = self.stock.cos_sin_cache
        if NORM in fusion:
            keywords |= {"q_norm_weight": self.q_weight, "k_norm_weight": self.k_weight}
        if KV_WRITE in fusion:
            keywords |= {"key_buffer": self.keys, "value_buffer": self.values}
            keywords |= {"v": self.v, "slots": self.slots}
        return keywords

    @property
    def _layout(self) -> dict[str, Any]:
        names = ("sections", "interleaved", "neox")
        return {"head_size": HEAD_SIZE} | {name: getattr(self.shape, name) for name in names}

    def _sglang(self, fusion: str) -> None:
        """The kernels that a stock server runs on CUDA, in its order."""
        if NORM in fusion:
            from sglang.kernels.ops.layernorm.norm import fused_inplace_qknorm

            q, k = (x.unflatten(1, (-1, HEAD_SIZE)) for x in (self.q, self.k))
            fused_inplace_qknorm(q, k, self.q_weight, self.k_weight)
        self.stock.forward_triton(self.positions, self.q, self.k)
        if KV_WRITE in fusion:
            from sglang.kernels.ops.kvcache.kvcache import store_cache

            store_cache(self.k, self.v, self.keys, self.values, self.slots)


@functools.cache
def _stock_layer(
    sections: tuple[int, ...], interleaved: bool, neox: bool, dtype: torch.dtype, device: str
) -> Any:
    from sglang.srt.layers.rotary_embedding import base, mrope

    # Otherwise, with no GPU, the constructor imports a compiled 1-D kernel that MRoPE never calls.
    with mock.patch.object(base, "_is_cpu", True):
        rotary = 2 * sum(sections)
        layer = mrope.MRotaryEmbedding(
            HEAD_SIZE, rotary, CACHE_ROWS, 1_000_000, neox, dtype, list(sections), interleaved
        )
    return layer.to(device, dtype)
