"""A block's MLP, with the activation inside the first matrix product where that is possible."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.activation import QuickGELU, SiluAndMul
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from transformers.activations import GELUTanh

from sglang_mm_resident.kernels._linear_activation.op import linear_activation, supports

# Below this, our kernel's large tiles leave most of a GPU idle.
_FEWEST_ROWS = 1024


@dataclass(frozen=True)
class Fused:
    mlp: Any
    first: Any
    second: Any
    gated: bool

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_cuda and len(x) < _FEWEST_ROWS:
            return self.mlp(x)
        return self.second(linear_activation(x, self.first.weight, self.first.bias, self.gated))[0]


def fastest(mlp: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    if isinstance(mlp.act, SiluAndMul | QuickGELU):
        gated = isinstance(mlp.act, SiluAndMul)
        first, second = (mlp.gate_up_proj, mlp.down_proj) if gated else (mlp.fc1, mlp.fc2)
        if is_plain(first) and supports(first.weight, gated):
            return Fused(mlp, first, second, gated)
    elif isinstance(mlp.act, GELUTanh) and hasattr(mlp, "linear_fc1"):
        first = mlp.linear_fc1
        # cuBLASLt's GELU is the tanh form. On the CPU, the same call computes the exact one.
        if is_plain(first) and first.weight.is_cuda and not torch.version.hip:
            return partial(_with_gelu_from_cublas, first, mlp.linear_fc2)
    return mlp


def is_plain(layer: Any) -> bool:
    """Neither quantised nor wrapped for LoRA, so its weight and bias say all that it does."""
    return isinstance(layer, LinearBase) and type(layer.quant_method) is UnquantizedLinearMethod


def _with_gelu_from_cublas(first: Any, second: Any, x: torch.Tensor) -> torch.Tensor:
    return second(torch._addmm_activation(first.bias, x, first.weight.T, use_gelu=True))[0]
