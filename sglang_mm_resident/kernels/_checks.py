"""Argument checks that the ops share. Each raises a ValueError that names the argument."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTEGERS = (torch.int32, torch.int64)


def require(
    name: str,
    x: Any,
    shape: tuple[int | str, ...],
    dtypes: Collection[torch.dtype] = (),
    device: torch.device | None = None,
    strided: int = 0,
) -> None:
    """A name in `shape` stands for any size. Only the first `strided` axes may have gaps."""
    if not isinstance(x, torch.Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(x).__name__}")
    sizes = zip(shape, x.shape, strict=False)
    if x.ndim != len(shape) or any([type(want) is int and want != size for want, size in sizes]):
        wanted, found = (", ".join(map(str, each)) for each in (shape, x.shape))
        raise ValueError(f"{name} must have shape ({wanted}), not ({found})")
    if dtypes and x.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    if device not in (None, x.device):
        raise ValueError(f"{name} must be on {device}, not {x.device}")
    if strided < x.ndim and not (x.is_contiguous() or x[(0,) * strided].is_contiguous()):
        part = f"each row of {name}" if strided else name
        raise ValueError(f"{part} must be contiguous; strides are {x.stride()}")


def require_one_of(name: str, value: object, allowed: Sequence[object]) -> None:
    if not any(isinstance(value, type(each)) and value == each for each in allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def apart(arguments: Mapping[str, Any], written: Collection[str]) -> Callable[..., None]:
    """A check of any arguments laid out as these are: none may reach into one that is written."""
    placed = [
        (index, name, *_rows(name, x, name in written))
        for index, (name, x) in enumerate(arguments.items())
        if type(x) is torch.Tensor and x.numel() and not x.is_meta  # others have no address
    ]
    pairs = [(a, b) for a, b in itertools.combinations(placed, 2) if {a[1], b[1]} & {*written}]

    def check(*given: Any) -> None:
        for (a, name, span, width, pitch), (b, other, b_span, b_width, b_pitch) in pairs:
            gap = given[b].data_ptr() - given[a].data_ptr()
            # Columns of one matrix are the usual case, and are spared the search.
            columns = pitch == b_pitch and width <= gap % pitch <= pitch - b_width
            if -b_span < gap < span and not columns and _share(given[a], given[b]):
                raise ValueError(f"{name} overlaps {other}")

    return check


def _share(*pair: torch.Tensor) -> bool:
    """NumPy works from addresses alone, so those of a device will do."""
    views = [
        SimpleNamespace(
            __array_interface__={
                "data": (x.data_ptr(), True),
                "shape": tuple(x.shape),
                "strides": tuple(stride * x.itemsize for stride in x.stride()),
                "typestr": f"|V{x.itemsize}",
            }
        )
        for x in pair
    ]
    return np.shares_memory(np.asarray(views[0]), np.asarray(views[1]))


def _rows(name: str, x: torch.Tensor, written: bool) -> tuple[int, int, int]:
    """In bytes: the span that it lies within, the width of a row, and how far apart rows start."""
    span = width = pitch = x.itemsize
    for stride, count in sorted(zip(x.stride(), x.shape, strict=True)):
        if count > 1:
            width, pitch = span, stride * x.itemsize
            if written and pitch < width:
                raise ValueError(f"the elements of {name} overlap; strides are {x.stride()}")
            span += pitch * (count - 1)
    return span, width, max(pitch, 1)
