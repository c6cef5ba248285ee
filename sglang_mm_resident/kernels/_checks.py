"""Argument checks that the ops share. Each raises a ValueError that names the argument."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch


class Footprint(NamedTuple):
    """The bytes of a tensor: `run` in a row, repeated at each (stride, count), smallest first."""

    run: int
    steps: tuple[tuple[int, int], ...]

    @property
    def span(self) -> int:
        return self.run + sum(stride * (count - 1) for stride, count in self.steps)


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            raise ValueError(f"{name} must be a tensor, not {type(value).__name__}")


def require_separate_elements(name: str, tensor: torch.Tensor) -> None:
    """Refuses an output whose elements share memory, such as an expanded tensor."""
    covered, steps = footprint(tensor)
    for stride, count in steps:
        if stride < covered:
            raise ValueError(f"the elements of {name} overlap; strides are {tensor.stride()}")
        covered += stride * (count - 1)


def require_apart(name: str, tensor: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    """Refuses two tensors that share a byte. Column slices of one matrix share none."""
    Apart({name: tensor, other_name: other}, (name, other_name))((tensor, other))


class Apart:
    """`require_apart` for each two of `names`, prepared for any arguments laid out as these are."""

    def __init__(self, arguments: Mapping[str, Any], names: Sequence[str]) -> None:
        self._names = list(arguments)
        placed = {
            index: footprint(tensor)
            for index, (name, tensor) in enumerate(arguments.items())
            if name in names and _has_address(tensor)
        }
        self._pairs = [
            (first, second, -placed[second].span, placed[first].span, placed[first], placed[second])
            for first, second in itertools.combinations(placed, 2)
        ]

    def __call__(self, arguments: Sequence[Any]) -> None:
        for first, second, before, after, of_first, of_second in self._pairs:
            gap = arguments[second].data_ptr() - arguments[first].data_ptr()
            if before < gap < after and collide(of_first, of_second, gap):
                raise ValueError(f"{self._names[first]} overlaps {self._names[second]}")


def _has_address(tensor: torch.Tensor | None) -> bool:
    """A tracer's tensors are of a subclass, and have none."""
    return type(tensor) is torch.Tensor and not tensor.is_meta


def footprint(tensor: torch.Tensor) -> Footprint:
    run = tensor.itemsize
    steps: list[tuple[int, int]] = []
    for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if count > 1 and not steps and stride * tensor.itemsize == run:
            run *= count
        elif count > 1:
            steps.append((stride * tensor.itemsize, count))
    return Footprint(run, tuple(steps)) if tensor.numel() else Footprint(0, ())


@functools.lru_cache(maxsize=1024)
def collide(first: Footprint, second: Footprint, gap: int) -> bool:
    """Whether the two share a byte, if `second` starts `gap` bytes after `first`."""
    if not (first.run and second.run and -second.span < gap < first.span):
        return False
    if not (first.steps or second.steps):
        return True
    if second.steps and (not first.steps or second.steps[-1] > first.steps[-1]):
        return collide(second, first, -gap)
    # Cut `first` into its outermost rows, and try those that lie within reach of `second`.
    (stride, count), row = first.steps[-1], Footprint(first.run, first.steps[:-1])
    lowest = 0
    if second.steps and second.steps[-1][0] == stride:
        # With equal strides, only the distance between two rows' numbers matters.
        lowest, second = 1 - second.steps[-1][1], Footprint(second.run, second.steps[:-1])
    if stride == 0:
        return collide(row, second, gap)
    near = range(
        max(lowest, (gap - row.span) // stride), min(count, (gap + second.span) // stride + 1)
    )
    return any(collide(row, second, gap - index * stride) for index in near)
