"""The sum that each block of a tower reads through a norm, and adds to."""

from collections.abc import Sequence
from typing import Any

import torch

from sglang_mm_resident._srt.tower.layers import is_plain, is_whole
from sglang_mm_resident.kernels._add_norm.op import add_norm


class Residual:
    """Takes any layer. Its output waits to be added by the norm that follows."""

    def __init__(self, x: torch.Tensor, update: torch.Tensor | None) -> None:
        self._x, self._update = x, update
        self._offset: torch.Tensor | None = None

    def add(self, layer: Any, hidden: torch.Tensor) -> None:
        self._update = layer(hidden)[0]

    def normed(self, norm: Any) -> torch.Tensor:
        update, self._update = self._update, None
        centres = isinstance(norm, torch.nn.LayerNorm)
        bias, eps = (norm.bias, norm.eps) if centres else (None, norm.variance_epsilon)
        return add_norm(self._x, update, norm.weight, bias, eps, self._offset)

    def total(self) -> torch.Tensor:
        """Valid until the next `add`."""
        update, self._update = self._update, None
        return self._x if update is None else self._x.add_(update)


class DirectResidual(Residual):
    """Each matrix product adds to the sum itself, which halves what a norm reads and writes.

    Torch gives a product either a bias or a matrix to add to. So the biases are summed apart, in
    fp32, and join the rest only where it is read.
    """

    def __init__(self, x: torch.Tensor, update: torch.Tensor | None, layers: Sequence[Any]) -> None:
        """`layers` are those that `add` will get, in that order."""
        super().__init__(x, update)
        biases = torch.stack([layer.bias for layer in layers])
        self._offsets = iter(biases.cumsum(0, dtype=torch.float32))

    @staticmethod
    def takes(layer: Any) -> bool:
        return is_plain(layer) and is_whole(layer) and layer.bias is not None

    def add(self, layer: Any, hidden: torch.Tensor) -> None:
        self._x.addmm_(hidden, layer.weight.T)
        self._offset = next(self._offsets)

    def total(self) -> torch.Tensor:
        assert self._offset is not None
        return torch.add(self._x, self._offset, out=torch.empty_like(self._x))
