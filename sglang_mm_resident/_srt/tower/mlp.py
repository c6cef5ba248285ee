"""A block's MLP, with the activation inside the first matrix product where that is possible."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.activation import QuickGELU, SiluAndMul
from transformers.activations import GELUTanh

from sglang_mm_resident._srt.tower.layers import is_plain
from sglang_mm_resident.kernels._linear_activation.op import linear_activation, supports

# Below this, our kernel's large tiles leave most of a GPU idle.
_FEWEST_ROWS = 1024
_LAYER_NAMES = (("gate_up_proj", "down_proj"), ("fc1", "fc2"), ("linear_fc1", "linear_fc2"))


class Halves(NamedTuple):
    hidden: Callable[[torch.Tensor], torch.Tensor]
    last: Any  # called as SGLang's layers are, which return a pair


@dataclass(frozen=True)
class Unfused:
    first: Any
    activation: Any

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.activation(self.first(x)[0])


class Fused(Unfused):
    @property
    def gated(self) -> bool:
        return isinstance(self.activation, SiluAndMul)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_cuda and len(x) < _FEWEST_ROWS:
            return super().__call__(x)
        return linear_activation(x, self.first.weight, self.first.bias, self.gated)


class FusedByCublas(Unfused):
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return torch._addmm_activation(self.first.bias, x, self.first.weight.T, use_gelu=True)


def halves(mlp: Any) -> Halves:
    for first, last in _LAYER_NAMES:
        if is_plain(layer := getattr(mlp, first, None)):
            return Halves(_fastest(layer, mlp.act), getattr(mlp, last))
    return Halves(mlp, lambda done: (done, None))


def _fastest(first: Any, activation: Any) -> Unfused:
    fused = Fused(first, activation)
    if isinstance(activation, SiluAndMul | QuickGELU) and supports(first.weight, fused.gated):
        return fused
    # cuBLASLt's GELU is the tanh form. On the CPU, the same call computes the exact one.
    if isinstance(activation, GELUTanh) and first.weight.is_cuda and not torch.version.hip:
        return FusedByCublas(first, activation)
    return Unfused(first, activation)
