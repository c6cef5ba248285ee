"""Argument checks that the ops share. Each raises a ValueError that names the argument."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")


def require_separate_elements(name: str, tensor: torch.Tensor) -> None:
    """Refuses an output whose elements share memory, such as an expanded tensor."""
    covered = tensor.itemsize
    for stride, count in _steps(tensor):
        if stride < covered:
            raise ValueError(f"the elements of {name} overlap; strides are {tensor.stride()}")
        covered += stride * (count - 1)


def require_apart(name: str, tensor: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    """Refuses two tensors if a row of one reaches into a row of the other."""
    Apart({name: tensor, other_name: other}, (name, other_name))((tensor, other))


class Apart:
    """`require_apart` for each two of `names`, prepared for any arguments laid out as these are."""

    def __init__(self, arguments: Mapping[str, Any], names: Sequence[str]) -> None:
        # A tracer's tensors are of a subclass, and have no address.
        placed = [
            (index, name, _rows(x))
            for index, (name, x) in enumerate(arguments.items())
            if name in names and type(x) is torch.Tensor and x.numel() and not x.is_meta
        ]
        self._pairs = list(itertools.combinations(placed, 2))

    def __call__(self, arguments: Sequence[Any]) -> None:
        for (first, name, a), (second, other_name, b) in self._pairs:
            gap = arguments[second].data_ptr() - arguments[first].data_ptr()
            if -b.span < gap < a.span and _rows_meet(a, b, gap):
                raise ValueError(f"{name} overlaps {other_name}")


class _Rows(NamedTuple):
    """In bytes: a tensor lies within `span`, in rows of `width` that start `pitch` apart."""

    span: int
    width: int
    pitch: int


def _rows_meet(a: _Rows, b: _Rows, gap: int) -> bool:
    """`b` starts `gap` bytes after `a`."""
    if a.pitch == b.pitch and a.width <= gap % a.pitch <= a.pitch - b.width:
        return False  # columns of one matrix
    for start in range(-gap, a.span - a.width - gap + 1, a.pitch):
        # The last row of `b` that starts before this row of `a` ends.
        nearest = min((start + a.width - 1) // b.pitch * b.pitch, b.span - b.width)
        if nearest >= 0 and nearest + b.width > start:
            return True
    return False


def _rows(tensor: torch.Tensor) -> _Rows:
    *inner, (pitch, rows) = _steps(tensor) or [(0, 1)]
    width = tensor.itemsize + sum(stride * (count - 1) for stride, count in inner)
    return _Rows(width + pitch * (rows - 1), width, pitch or width)


def _steps(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """(stride in bytes, count) of each dimension that repeats, smallest first."""
    dimensions = zip(tensor.stride(), tensor.shape, strict=True) if tensor.numel() else ()
    return sorted((stride * tensor.itemsize, count) for stride, count in dimensions if count > 1)
