"""The sum that each block of a tower reads through a norm, and adds to."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sglang_mm_resident.kernels._add_norm import add_norm


class Residual:
    """Takes any layer. Its output waits to be added by the norm that follows."""

    def __init__(self, x: torch.Tensor) -> None:
        self._x = x
        self._update: torch.Tensor | None = None
        self._offset: torch.Tensor | None = None

    def add(self, layer: Any, hidden: torch.Tensor) -> None:
        self._update = layer(hidden)[0]

    def normed(self, norm: Any) -> torch.Tensor:
        """A norm that is several rows wide takes them side by side."""
        width, offset = len(norm.weight), self._offset
        update, self._update = self._update, None
        if update is not None:
            update = update.view(-1, width)
        if offset is not None and len(offset) < width:
            offset = offset.repeat(width // len(offset))
        centres = isinstance(norm, torch.nn.LayerNorm)
        bias, eps = (norm.bias, norm.eps) if centres else (None, norm.variance_epsilon)
        return add_norm(self._x.view(-1, width), update, norm.weight, bias, eps, offset)


class DirectResidual(Residual):
    """Each matrix product adds to the sum itself, which halves what a norm reads and writes.

    Torch gives a product either a bias or a matrix to add to. So the biases are summed apart, in
    fp32, and join the rest only where it is read.
    """

    def __init__(self, x: torch.Tensor, layers: Sequence[Any]) -> None:
        """`layers` are those that `add` will get, in that order."""
        super().__init__(x)
        self._offsets: Iterator[torch.Tensor | None] = itertools.repeat(None)
        if layers[0].bias is not None:
            biases = torch.stack([layer.bias for layer in layers])
            self._offsets = iter(biases.cumsum(0, dtype=torch.float32))

    def add(self, layer: Any, hidden: torch.Tensor) -> None:
        self._x.addmm_(hidden, layer.weight.T)
        self._offset = next(self._offsets)
