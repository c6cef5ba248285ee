"""A block's MLP, with the activation inside the first matrix product where that is possible."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sglang_mm_resident._vision.tower.parts import Layers
from sglang_mm_resident.kernels._linear_activation import linear_activation, supports

# Below this, our kernel's large tiles leave most of a GPU idle.
_FEWEST_ROWS = 1024


class Halves(NamedTuple):
    hidden: Callable[[torch.Tensor], torch.Tensor]
    last: Any  # called as SGLang's layers are, which return a pair
    fused: tuple[Any, bool] | None = None  # the layer that our kernel takes, and if it is gated


def halves(mlp: Any, names: tuple[str, str, str], layers: Layers) -> Halves:
    first: Any = getattr(mlp, names[0], None)
    if not layers.is_plain(first):
        return Halves(mlp, lambda done: (done, None))
    activation, last = getattr(mlp, names[1]), getattr(mlp, names[2])
    name = layers.activation_name(activation)
    gated = name == "swiglu"

    def apart(x: torch.Tensor) -> torch.Tensor:
        return activation(first(x)[0])

    def by_our_kernel(x: torch.Tensor) -> torch.Tensor:
        if x.is_cuda and len(x) < _FEWEST_ROWS:
            return apart(x)
        return linear_activation(x, first.weight, first.bias, gated)

    def by_cublas(x: torch.Tensor) -> torch.Tensor:
        return torch._addmm_activation(first.bias, x, first.weight.T, use_gelu=True)

    if name in ("swiglu", "quick_gelu") and supports(first.weight, gated):
        return Halves(by_our_kernel, last, (first, gated))
    # cuBLASLt's GELU is the tanh form. On the CPU, the same call computes the exact one.
    if name == "gelu_tanh" and first.weight.is_cuda and not torch.version.hip:
        return Halves(by_cublas, last)
    return Halves(apart, last)
