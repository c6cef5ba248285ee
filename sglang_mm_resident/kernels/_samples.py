"""A call of an op for the start-up check, which also compiles it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

ROWS, FP32_ERROR = 5, 2e-5
# Takes a shape. Gives normal random numbers on the CPU, in the model's dtype.
Draw = Callable[..., torch.Tensor]


class Sample(NamedTuple):
    """A call on which an op and its twin must agree, in result and in what they write."""

    name: str
    op: Callable[..., torch.Tensor | None]
    twin: Callable[..., torch.Tensor | None]
    arguments: tuple[Any, ...]
    error: float
