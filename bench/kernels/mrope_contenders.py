"""Real models' MRoPE shapes, and each implementation as a call on the same inputs."""

import functools
import importlib
import importlib.util
import os
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from sglang_mm_resident.kernels import apply_mrope

from .timing import Call

HEAD_SIZE = 128
CACHE_ROWS = 32768
OURS, SGLANG, VLLM, TORCH = "ours", "SGLang", "vLLM", "plain torch"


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
        qkv = torch.randn(tokens, sum(widths), dtype=dtype, device=device)
        self.q, self.k, self.v = qkv.split(widths, dim=1)
        self.positions = torch.randint(CACHE_ROWS, (3, tokens), device=device)
        self.stock = _stock_layer(shape.sections, shape.interleaved, shape.neox, dtype, device)

    def contenders(self) -> dict[str, Call]:
        """Plain torch is SGLang's native path, and returns q and k; the rest work in place."""
        arguments = (self.positions, self.q, self.k)
        calls: dict[str, Call] = {
            name: functools.partial(apply_mrope, **keywords)
            for name, keywords in self.our_keywords().items()
        }
        calls[SGLANG] = functools.partial(self.stock.forward_triton, *arguments)
        if vllm_mrope():
            calls[VLLM] = self._vllm
        calls[TORCH] = functools.partial(self.stock.forward_native, *arguments)
        return calls

    def our_keywords(self) -> dict[str, dict[str, Any]]:
        """The arguments of `apply_mrope`: alone, and with each fusion that the server can add."""
        shape, name, tokens = self.shape, OURS, len(self.q)
        keywords = {
            "q": self.q,
            "k": self.k,
            "positions": self.positions,
            "cos_sin_cache": self.stock.cos_sin_cache,
            "head_size": HEAD_SIZE,
            "sections": shape.sections,
            "interleaved": shape.interleaved,
            "neox": shape.neox,
        }
        variants = {name: keywords}
        if shape.has_norm:
            name += " + norm"
            q_weight, k_weight = self.q.new_ones(2, HEAD_SIZE)
            variants[name] = keywords | {"q_norm_weight": q_weight, "k_norm_weight": k_weight}
        keys, values = self.q.new_empty(2, tokens + 1, shape.k_heads, HEAD_SIZE)
        slots = torch.arange(1, tokens + 1, device=self.q.device)
        kv_write = {"v": self.v, "key_buffer": keys, "value_buffer": values, "slots": slots}
        return variants | {f"{name} + KV write": variants[name] | kv_write}

    def _vllm(self) -> None:
        # Its kernel takes rows that are already gathered, so its layer gathers them first.
        cos, sin = self.stock.cos_sin_cache[self.positions].chunk(2, dim=-1)
        shape = self.shape
        options = (list(shape.sections), HEAD_SIZE, shape.rotary, shape.interleaved, shape.neox)
        vllm_mrope().triton_mrope(self.q, self.k, cos, sin, *options)


@functools.cache
def vllm_mrope() -> Any:
    """vLLM's module, or None if vLLM is not installed."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:  # a mere directory of that name has no origin
        return None
    # With no GPU, vLLM replaces Triton by a placeholder, unless the GPUs seem only to be hidden.
    hidden = {} if torch.cuda.is_available() else {"CUDA_VISIBLE_DEVICES": ""}
    with mock.patch.dict(os.environ, hidden):
        return importlib.import_module("vllm.model_executor.layers.rotary_embedding.mrope")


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
