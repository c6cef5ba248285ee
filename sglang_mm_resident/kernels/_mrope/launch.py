"""Plans the MRoPE kernel's launch. Its tiles never depend on the token count."""

import functools
from dataclasses import dataclass
from typing import Any

from triton import next_power_of_2

from sglang_mm_resident.kernels import _tuning
from sglang_mm_resident.kernels._chip import Chip, chip_of
from sglang_mm_resident.kernels._launcher import Launch
from sglang_mm_resident.kernels._mrope.angles import pack_axes
from sglang_mm_resident.kernels._mrope.kernel import mrope_kernel
from sglang_mm_resident.kernels._mrope.spec import HeadLayout, Tensors

TABLE_NAME = "mrope"
WARP_CHOICES = (1, 2, 4, 8)
_VECTOR_BYTES = 16


@_tuning.settings_of(TABLE_NAME)
@dataclass(frozen=True)
class Settings:
    warps: int = 4

    def __post_init__(self) -> None:
        if self.warps not in WARP_CHOICES:
            raise ValueError(f"warps must be one of {WARP_CHOICES}, not {self.warps}")


def plan(
    tensors: Tensors,
    geometry: HeadLayout,
    norm_eps: float,
    settings: Settings | None = None,
    chip: Chip | None = None,
) -> Launch:
    q, k, positions, cache, _, _, v, key_buffer, value_buffer, slots = tensors
    settings = settings or _tuning.tuned(TABLE_NAME, table_key(geometry))
    constants, options = _tiles(geometry, settings, chip or chip_of(q.device))
    position_strides = positions.stride() if positions.ndim == 2 else (0, positions.stride(0))
    kv_write: tuple[int | None, ...] = (None,) * 5
    if v is not None and key_buffer is not None and value_buffer is not None and slots is not None:
        strides = (x.stride(0) for x in (v, key_buffer, value_buffer, slots))
        kv_write = (*strides, key_buffer.shape[0])
    return Launch(
        mrope_kernel,
        (q.shape[0],),
        q.stride(0),
        k.stride(0),
        *position_strides,
        cache.stride(0),
        cache.shape[0] - 1,
        norm_eps,
        *kv_write,
        *constants,
        **options,
    )


def table_key(geometry: HeadLayout) -> str:
    """This geometry's name in a tuning table. Stored tables depend on its exact form."""
    g = geometry
    words = [
        f"heads={g.q_heads}/{g.k_heads} size={g.head_size} rotary={2 * len(g.axes)}",
        "neox" if g.neox else "gptj",
        f"{8 * g.dtype.itemsize}-bit",
    ]
    return " ".join(words + ["norm"] * g.norm + ["kv"] * (g.v_width > 0))


@functools.cache
def _tiles(
    geometry: HeadLayout, settings: Settings, chip: Chip
) -> tuple[tuple[Any, ...], dict[str, int]]:
    """The kernel's trailing constants, and its compiler options."""
    g, heads, pairs = geometry, geometry.q_heads + geometry.k_heads, len(geometry.axes)
    width = next_power_of_2(pairs if g.neox else 2 * pairs)
    spans = _spans(g, width)
    lanes_a_warp = chip.warp_lanes * _VECTOR_BYTES // g.dtype.itemsize
    # A small model's heads cannot keep many warps busy.
    warps = min(settings.warps, max(next_power_of_2(heads) * width // lanes_a_warp, 1))
    rows = min(max(warps * lanes_a_warp // width, 1), next_power_of_2(heads))
    constants = (g.q_heads, g.k_heads, g.head_size, pairs, *pack_axes(g.axes), g.neox, g.v_width)
    padding = (rows, next_power_of_2(pairs), spans, next_power_of_2(g.v_width))
    options = {"num_warps": warps}
    if not chip.amd:
        # Without a generous register limit, NVIDIA's assembler saves registers by delaying loads.
        options |= {"maxnreg": 255, "launch_pdl": chip.early_launch}
    # Triton 3.6 cannot compile for AMD a tile that has heads of both q and k.
    k_first = g.q_heads + -g.q_heads % rows if chip.amd else g.q_heads
    return (*constants, *padding, k_first, chip.early_launch), options


def _spans(geometry: HeadLayout, width: int) -> tuple[tuple[int, int], ...]:
    """The first lane of each span of a head, and how many of its `width` lanes are in use."""
    pairs, size = len(geometry.axes), geometry.head_size
    spans = [(0, pairs), (pairs, pairs)] if geometry.neox else [(0, 2 * pairs)]
    if geometry.norm or geometry.v_width:
        spans += [(first, min(width, size - first)) for first in range(2 * pairs, size, width)]
    return tuple(spans)
