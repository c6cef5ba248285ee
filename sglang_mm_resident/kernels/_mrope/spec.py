"""The arguments of one `apply_mrope` call, their checks, and the geometry that they imply."""

import functools
import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sglang_mm_resident.kernels._checks import require_tensors
from sglang_mm_resident.kernels._mrope.axes import axis_of_each_pair

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_INTEGERS = (torch.int32, torch.int64)
_REQUIRED = ("q", "k", "positions", "cos_sin_cache")
_NORM = ("q_norm_weight", "k_norm_weight")
_KV_WRITE = ("v", "key_buffer", "value_buffer", "slots")

_Given = dict[str, torch.Tensor]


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
    if layout not in (None, "glm", "ernie"):
        raise ValueError(f"layout must be None, 'glm' or 'ernie', not {layout!r}")
    if not isinstance(norm_eps, (float, numbers.Real)) or not 0 <= float(norm_eps) < math.inf:
        raise ValueError(f"norm_eps must be a finite number, at least 0, not {norm_eps!r}")
    return RotaryOptions(head_size, sizes, bool(interleaved), bool(neox), layout, float(norm_eps))


def check(tensors: Tensors, options: RotaryOptions) -> HeadLayout:
    """Looks only at shapes, strides, dtypes and devices."""
    head_size, sections, interleaved, neox, layout, _ = options
    given = {name: x for name, x in tensors._asdict().items() if x is not None or name in _REQUIRED}
    require_tensors(**given)
    q, k = given["q"], given["k"]
    for name, tensor in given.items():
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}")
    _check_dtype("q", q, _FLOATS)
    _check_heads(given, head_size)
    _check_angles(given, head_size, sections)
    norm, kv_write = _all_or_none(given, _NORM), _all_or_none(given, _KV_WRITE)
    if norm:
        _check_norm(given, head_size)
    if kv_write:
        _check_kv_write(given)
    q_heads, k_heads = q.shape[1] // head_size, k.shape[1] // head_size
    axes = axis_of_each_pair(sections, interleaved, layout)
    v_width = given["v"].shape[1] if kv_write else 0
    return _geometry(q_heads, k_heads, head_size, axes, neox, q.dtype, norm, v_width)


def _check_heads(given: _Given, head_size: int) -> None:
    for name in ("q", "k"):
        _check_activation(name, given)
        width = given[name].shape[1]
        if width % head_size:
            raise ValueError(f"{name} is {width} wide, not a multiple of head_size {head_size}")


def _check_angles(given: _Given, head_size: int, sections: tuple[int, ...]) -> None:
    positions, cache, tokens = given["positions"], given["cos_sin_cache"], given["q"].shape[0]
    _check_dtype("positions", positions, _INTEGERS)
    _check_shape("positions", positions, (3, tokens), (tokens,))
    _check_dtype("cos_sin_cache", cache, _FLOATS)
    if len(cache.shape) != 2 or 0 in cache.shape or cache.shape[1] % 2:
        raise ValueError(
            "cos_sin_cache must be (positions, rotary), not empty and with an even rotary size, "
            f"not {tuple(cache.shape)}"
        )
    _check_rows("cos_sin_cache", cache)
    rotary = cache.shape[1]
    if rotary > head_size:
        raise ValueError(f"cos_sin_cache is {rotary} wide, more than head_size {head_size}")
    if sum(sections) != rotary // 2:
        raise ValueError(
            f"sections must be three sizes that sum to {rotary // 2}, half the width of "
            f"cos_sin_cache, not {list(sections)}"
        )


def _check_norm(given: _Given, head_size: int) -> None:
    for name in _NORM:
        _check_dtype(name, given[name], _FLOATS)
        _check_shape(name, given[name], (head_size,))
        if given[name].stride() != (1,):
            raise ValueError(f"{name} must be contiguous")


def _check_kv_write(given: _Given) -> None:
    _check_activation("v", given)
    _check_dtype("slots", given["slots"], _INTEGERS)
    _check_shape("slots", given["slots"], (given["q"].shape[0],))
    for name, source in (("key_buffer", "k"), ("value_buffer", "v")):
        buffer, width = given[name], given[source].shape[1]
        _check_dtype(name, buffer, (given[source].dtype,))
        if len(buffer.shape) < 2 or 0 in buffer.shape or math.prod(buffer.shape[1:]) != width:
            raise ValueError(
                f"{name} must be (slots, ...) with {width} elements a slot, as {source} has, "
                f"not {tuple(buffer.shape)}"
            )
        _check_rows(name, buffer)
    if given["key_buffer"].shape[0] != given["value_buffer"].shape[0]:
        raise ValueError("key_buffer and value_buffer must have the same number of slots")


def _all_or_none(given: _Given, names: tuple[str, ...]) -> bool:
    missing = [name for name in names if name not in given]
    if 0 < len(missing) < len(names):
        raise ValueError(f"{', '.join(names)} go together; missing: {', '.join(missing)}")
    return not missing


def _check_activation(name: str, given: _Given) -> None:
    tensor, q = given[name], given["q"]
    if len(tensor.shape) != 2 or not tensor.shape[1]:
        raise ValueError(f"{name} must be (tokens, heads * head_size), not {tuple(tensor.shape)}")
    if tensor.shape[0] != q.shape[0]:
        raise ValueError(f"{name} has {tensor.shape[0]} tokens, but q has {q.shape[0]}")
    _check_dtype(name, tensor, (q.dtype,))
    _check_rows(name, tensor)


def _check_rows(name: str, tensor: torch.Tensor) -> None:
    rows, strides, width = tensor.shape[0], tensor.stride(), 1
    for size, stride in zip(tensor.shape[:0:-1], strides[:0:-1], strict=True):
        if rows and size > 1 and stride != width:
            raise ValueError(f"each row of {name} must be contiguous; strides are {strides}")
        width *= size
    if rows > 1 and strides[0] < width:
        raise ValueError(f"the rows of {name} overlap; strides are {strides}")


def _check_dtype(name: str, tensor: torch.Tensor, allowed: tuple[torch.dtype, ...]) -> None:
    if tensor.dtype not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(str, allowed))}, not {tensor.dtype}")


def _check_shape(name: str, tensor: torch.Tensor, *allowed: tuple[int, ...]) -> None:
    if tensor.shape not in allowed:
        shapes = " or ".join(map(str, allowed))
        raise ValueError(f"{name} must have shape {shapes}, not {tuple(tensor.shape)}")
