"""Our MRoPE kernel beside SGLang's, on real models' shapes."""

import itertools
import statistics
from dataclasses import asdict
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import torch

from sglang_mm_resident.kernels import apply_mrope
from sglang_mm_resident.kernels._mrope import launch
from sglang_mm_resident.kernels._mrope.op import checked_call

from . import timing
from .report import Report, Target

HEAD_SIZE, CACHE_ROWS = 128, 32768
TOKENS = (1, 32, 256, 8192)
_DECODE_TOKENS = 256  # up to here, a launch costs more than its bytes
# The most of SGLang's time that ours may take.
_EACH, _IN_GEOMETRIC_MEAN, _FUSED, _ON_THE_HOST = 1.0, 0.9, 0.6, 1.0
NORM, KV_WRITE = " + norm", " + KV write"


class Shape(NamedTuple):
    q_heads: int
    k_heads: int
    sections: tuple[int, int, int]
    interleaved: bool = False
    neox: bool = True
    fusions: tuple[str, ...] = (KV_WRITE,)  # what a server may add to the rotation, the most last


SHAPES = {
    "Qwen2.5-VL-7B": Shape(28, 4, (16, 24, 24)),
    "Qwen2.5-VL-32B tp 2": Shape(20, 4, (16, 24, 24)),
    "Qwen3-VL-8B": Shape(32, 8, (24, 20, 20), interleaved=True, fusions=(NORM, NORM + KV_WRITE)),
    "GLM-4.1V": Shape(32, 2, (8, 12, 12), neox=False),
}


class Layer:
    """As in the server, q, k and v are views of the fused projection."""

    def __init__(self, shape: Shape, tokens: int, device: str, dtype: Any = torch.bfloat16) -> None:
        widths = [HEAD_SIZE * heads for heads in (shape.q_heads, shape.k_heads, shape.k_heads)]
        self.shape, self.qkv = shape, torch.randn(tokens, sum(widths), dtype=dtype, device=device)
        self.q, self.k, self.v = self.qkv.split(widths, dim=1)
        self.positions = torch.randint(CACHE_ROWS, (3, tokens), device=device)
        self.rotary = _stock_rotary(shape.sections, shape.interleaved, shape.neox, dtype, device)
        self.weights = tuple(torch.rand(2, HEAD_SIZE, dtype=dtype, device=device) + 0.5)
        self.keys, self.values = self.qkv.new_zeros(2, tokens + 1, widths[1])
        self.slots = 1 + torch.randperm(tokens, device=device)

    def calls(self, fusion: str = "") -> dict[str, Any]:
        given = {name: getattr(self.shape, name) for name in ("sections", "interleaved", "neox")}
        if NORM in fusion:
            given |= {"q_norm_weight": self.weights[0], "k_norm_weight": self.weights[1]}
        if KV_WRITE in fusion:
            given |= {"key_buffer": self.keys, "value_buffer": self.values}
            given |= {"v": self.v, "slots": self.slots}
        tensors = self.q, self.k, self.positions, self.rotary.cos_sin_cache
        ours = partial(apply_mrope, *tensors, head_size=HEAD_SIZE, **given)
        return {"ours": ours, "SGLang": partial(self._stock, fusion)}

    def _stock(self, fusion: str) -> Any:
        """The kernels that a stock server runs, in its order."""
        if not self.q.is_cuda:
            return self.rotary.forward_native(self.positions, self.q, self.k)
        if NORM in fusion:
            from sglang.kernels.ops.layernorm.norm import fused_inplace_qknorm

            q, k = (x.unflatten(1, (-1, HEAD_SIZE)) for x in (self.q, self.k))
            fused_inplace_qknorm(q, k, *self.weights)
        self.rotary.forward_triton(self.positions, self.q, self.k)
        if KV_WRITE in fusion:
            from sglang.kernels.ops.kvcache.kvcache import store_cache

            store_cache(self.k, self.v, self.keys, self.values, self.slots)


@cache
def _stock_rotary(sections: Any, interleaved: bool, neox: bool, dtype: Any, device: str) -> Any:
    from sglang.srt.layers.rotary_embedding import base, mrope

    # Otherwise, with no GPU, the constructor imports a compiled 1-D kernel that MRoPE never calls.
    with mock.patch.object(base, "_is_cpu", True):
        sizes = HEAD_SIZE, 2 * sum(sections), CACHE_ROWS, 1_000_000
        return mrope.MRotaryEmbedding(*sizes, neox, dtype, [*sections], interleaved).to(
            device, dtype
        )


def measure(report: Report) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, shape in SHAPES.items():
        times = timing.on_host(Layer(shape, 32, device).calls(), repeats=50)
        report.add("MRoPE, host us of an eager call on 32 tokens", name, times, _ON_THE_HOST)
    if device == "cpu":
        return
    ratios = []
    for (name, shape), tokens in itertools.product(SHAPES.items(), TOKENS):
        layer, case, fusion = Layer(shape, tokens, device), f"{name}, {tokens}", shape.fusions[-1]
        ratios.append(report.add("MRoPE, us", case, timing.on_gpu(layer.calls()), _EACH))
        limit = _FUSED if tokens <= _DECODE_TOKENS else None
        report.add("MRoPE, us", case + fusion, timing.on_gpu(layer.calls(fusion)), limit)
    mean = statistics.geometric_mean(ratios)
    report.targets.append(Target("MRoPE, geometric mean over SGLang's", mean, _IN_GEOMETRIC_MEAN))


def tune(device: str = "cuda") -> tuple[str, dict[str, dict[str, int]]]:
    table, candidates = {}, [launch.Settings(warps) for warps in launch.WARP_CHOICES]
    for whole, ranks in itertools.product(SHAPES.values(), (1, 2, 4, 8)):
        if whole.q_heads % ranks:
            continue
        shape = Shape(whole.q_heads // ranks, max(whole.k_heads // ranks, 1), *whole[2:])
        for fusion in ("", *shape.fusions):
            cases = []
            for tokens in TOKENS:
                ours = Layer(shape, tokens, device).calls(fusion)["ours"]
                tensors, geometry, eps = checked_call(*ours.args, **ours.keywords)
                plan = partial(launch.plan, tensors, geometry, eps)
                cases.append({each: partial(plan(each), *tensors) for each in candidates})
            table[launch.table_key(geometry)] = asdict(timing.fastest(cases))
    return launch.TABLE_NAME, table
