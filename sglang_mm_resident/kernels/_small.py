"""What the one-file ops share: a check of an argument, and samples for the start-up check."""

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


def require_shape(
    name: str, tensor: torch.Tensor | None, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> None:
    if tensor is None:
        return
    if tensor.shape != shape or dtype not in (None, tensor.dtype) or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be a contiguous {dtype or 'tensor'} of {shape}, "
            f"not {tensor.dtype} of {tuple(tensor.shape)}"
        )
