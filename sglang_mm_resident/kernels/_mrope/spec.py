"""The arguments of one `apply_mrope` call, their checks, and the geometry that they imply."""

import functools
import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sglang_mm_resident.kernels._checks import FLOATS, INTEGERS, require, require_one_of


class Tensors(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    positions: torch.Tensor
    cos_sin_cache: torch.Tensor
    q_norm_weight: torch.Tensor | None
    k_norm_weight: torch.Tensor | None
    v: torch.Tensor | None
    key_buffer: torch.Tensor | None
    value_buffer: torch.Tensor | None
    slots: torch.Tensor | None


class RotaryOptions(NamedTuple):
    head_size: int
    sections: tuple[int, ...]
    interleaved: bool
    neox: bool
    layout: str | None
    norm_eps: float


@dataclass(frozen=True, eq=False)
class HeadLayout:
    """What is the same at every token count. Equal ones are one object, so it hashes quickly."""

    q_heads: int
    k_heads: int
    head_size: int
    axes: tuple[int, ...]
    neox: bool
    dtype: torch.dtype
    norm: bool
    v_width: int  # 0 without the KV write


_geometry = functools.cache(HeadLayout)


def check_options(
    head_size: Any, sections: Any, interleaved: Any, neox: Any, layout: Any, norm_eps: Any
) -> RotaryOptions:
    if not isinstance(head_size, int) or head_size <= 0:
        raise ValueError(f"head_size must be a positive integer, not {head_size!r}")
    sizes = tuple(sections) if hasattr(sections, "__iter__") else ()
    if len(sizes) != 3 or not all([isinstance(size, int) and size >= 0 for size in sizes]):
        raise ValueError(f"sections must be three sizes, not {sections!r}")
    require_one_of("layout", layout, (None, "glm", "ernie"))
    if not isinstance(norm_eps, (float, numbers.Real)) or not 0 <= float(norm_eps) < math.inf:
        raise ValueError(f"norm_eps must be a finite number, at least 0, not {norm_eps!r}")
    return RotaryOptions(head_size, sizes, bool(interleaved), bool(neox), layout, float(norm_eps))


def check(tensors: Tensors, options: RotaryOptions) -> HeadLayout:
    """Looks only at shapes, strides, dtypes and devices."""
    head_size, sections, interleaved, neox, layout, _ = options
    q, k, positions, cache, q_weight, k_weight, v, *kv_write = tensors
    require("q", q, ("tokens", "heads * head_size"), FLOATS, strided=1)
    require("k", k, (len(q), "heads * head_size"), [q.dtype], q.device, strided=1)
    for name, x in (("q", q), ("k", k)):
        if not x.shape[1] or x.shape[1] % head_size:
            raise ValueError(
                f"{name} is {x.shape[1]} wide, not a multiple of head_size {head_size}"
            )
    axes = (3,) if getattr(positions, "ndim", 2) != 1 else ()
    require("positions", positions, (*axes, len(q)), INTEGERS, q.device, strided=2)
    rotary = 2 * sum(sections)
    require("cos_sin_cache", cache, ("positions", "rotary"), FLOATS, q.device, strided=1)
    if not cache.numel() or not rotary == cache.shape[1] <= head_size:
        raise ValueError(
            f"cos_sin_cache must have a row, be twice as wide as sections {list(sections)} sum to, "
            f"and no wider than head_size {head_size}, but it is {tuple(cache.shape)}"
        )
    if norm := q_weight is not None or k_weight is not None:
        require("q_norm_weight", q_weight, (head_size,), FLOATS, q.device)
        require("k_norm_weight", k_weight, (head_size,), FLOATS, q.device)
    v_width = _check_kv_write(k, v, *kv_write) if any(x is not None for x in (v, *kv_write)) else 0
    heads = q.shape[1] // head_size, k.shape[1] // head_size
    pairs = axis_of_each_pair(sections, interleaved, layout)
    return _geometry(*heads, head_size, pairs, neox, q.dtype, norm, v_width)


def _check_kv_write(k: torch.Tensor, v: Any, key_buffer: Any, value_buffer: Any, slots: Any) -> int:
    require("v", v, (len(k), "heads * head_size"), [k.dtype], k.device, strided=1)
    require("slots", slots, (len(k),), INTEGERS, k.device, strided=1)
    for name, buffer, x in (("key_buffer", key_buffer, k), ("value_buffer", value_buffer, v)):
        a_slot = getattr(buffer, "shape", ())[1:]
        require(name, buffer, ("slots", *a_slot), [k.dtype], k.device, strided=1)
        if not buffer.numel() or math.prod(a_slot) != x.shape[1]:
            raise ValueError(f"{name} must have slots of {x.shape[1]} elements, not {buffer.shape}")
    if len(key_buffer) != len(value_buffer):
        raise ValueError("key_buffer and value_buffer must have the same number of slots")
    return v.shape[1]


@functools.cache
def axis_of_each_pair(
    sections: tuple[int, ...], interleaved: bool, layout: str | None
) -> tuple[int, ...]:
    """Which position turns each rotary pair: 0 is time, 1 height and 2 width."""
    if layout == "glm":
        return _take_turns(sections)
    if layout == "ernie":
        height, width, time = sections
        if height != width or interleaved:
            raise ValueError(
                "layout 'ernie' is not interleaved and needs equal height and width sections, "
                f"got sections {list(sections)} and interleaved={interleaved}"
            )
        return (1, 2) * height + (0,) * time
    if interleaved:
        return tuple(
            pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(sum(sections))
        )
    return (0,) * sections[0] + (1,) * sections[1] + (2,) * sections[2]


def _take_turns(sections: tuple[int, ...]) -> tuple[int, ...]:
    """The axes alternate, and one that has had its share passes its turn to the next."""
    axes: list[int] = []
    for pair in range(sum(sections)):
        in_line = ((pair + step) % 3 for step in range(3))
        axes.append(next(axis for axis in in_line if axes.count(axis) < sections[axis]))
    return tuple(axes)
