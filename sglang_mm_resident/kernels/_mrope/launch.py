"""Launches the MRoPE kernel. Its tiles follow from the geometry, never from the token count."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from triton import next_power_of_2

from sglang_mm_resident.kernels import _tuning
from sglang_mm_resident.kernels._mrope.angles import pack_axes
from sglang_mm_resident.kernels._mrope.kernel import mrope_kernel
from sglang_mm_resident.kernels._mrope.spec import Geometry, Tensors

WARP_CHOICES = (1, 2, 4, 8)
_VECTOR_BYTES = 16
# The fewest warps that keep a thread to ten vectors. Each warp repeats about 75 instructions of
# set-up, but one that holds more than this is slow to finish and short of registers.
_VECTORS_A_THREAD = 10


@dataclass(frozen=True)
class Settings:
    warps: int

    def __post_init__(self) -> None:
        if self.warps not in WARP_CHOICES:
            raise ValueError(f"warps must be one of {WARP_CHOICES}, not {self.warps}")


def rotate(
    tensors: Tensors, geometry: Geometry, norm_eps: float, settings: Settings | None = None
) -> None:
    q, k, positions, cache, _, _, v, key_buffer, value_buffer, slots = tensors
    constants, options = _plan(geometry, settings, torch.version.hip is not None)
    position_strides = positions.stride() if positions.ndim == 2 else (0, positions.stride(0))
    kv_write: tuple[int | None, ...] = (None,) * 5
    if v is not None and key_buffer is not None and value_buffer is not None and slots is not None:
        strides = (x.stride(0) for x in (v, key_buffer, value_buffer, slots))
        kv_write = (*strides, key_buffer.shape[0])
    mrope_kernel[(q.shape[0],)](
        *tensors,
        q.stride(0),
        k.stride(0),
        *position_strides,
        cache.stride(0),
        cache.shape[0] - 1,
        float(norm_eps),
        *kv_write,
        *constants,
        **options,
    )


def table_key(geometry: Geometry) -> str:
    """This geometry's name in a tuning table. Stored tables depend on its exact form."""
    g = geometry
    words = [
        f"heads={g.q_heads}/{g.k_heads} size={g.head_size} rotary={2 * len(g.axes)}",
        "neox" if g.neox else "gptj",
        f"{8 * g.dtype.itemsize}-bit",
    ]
    return " ".join(words + ["norm"] * g.norm + ["kv"] * (g.v_width > 0))


@functools.cache
def _plan(
    geometry: Geometry, settings: Settings | None, amd: bool
) -> tuple[tuple[Any, ...], dict[str, int]]:
    """The kernel's trailing constants, and its compiler options."""
    g, heads, pairs = geometry, geometry.q_heads + geometry.k_heads, len(geometry.axes)
    width = next_power_of_2(pairs if g.neox else 2 * pairs)
    spans = _spans(g, width)
    warp_lanes = (64 if amd else 32) * _VECTOR_BYTES // g.dtype.itemsize
    if settings is None:
        # Without the norm, only k's heads load the lanes that do not rotate.
        lanes = width * sum(heads if g.norm or at < 2 * pairs else g.k_heads for at, _ in spans)
        needed = lanes / (warp_lanes * _VECTORS_A_THREAD)
        built_in = Settings(next((n for n in WARP_CHOICES if n >= needed), WARP_CHOICES[-1]))
        settings = _tuning.tuned("mrope", table_key(g), built_in)
    rows = min(max(settings.warps * warp_lanes // width, 1), next_power_of_2(heads))
    constants = (g.q_heads, g.k_heads, g.head_size, pairs, *pack_axes(g.axes), g.neox, g.v_width)
    padding = (rows, next_power_of_2(pairs), spans, next_power_of_2(g.v_width))
    # Left to save registers, NVIDIA's assembler holds some loads back until others have arrived.
    options = {"num_warps": settings.warps} | ({} if amd else {"maxnreg": 255})
    return constants + padding, options


def _spans(geometry: Geometry, width: int) -> tuple[tuple[int, int], ...]:
    """The first lane of each span of a head, and how many of its `width` lanes are in use."""
    pairs, size = len(geometry.axes), geometry.head_size
    spans = [(0, pairs), (pairs, pairs)] if geometry.neox else [(0, 2 * pairs)]
    if geometry.norm or geometry.v_width:
        spans += [(first, min(width, size - first)) for first in range(2 * pairs, size, width)]
    return tuple(spans)
