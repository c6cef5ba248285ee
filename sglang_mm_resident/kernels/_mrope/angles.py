# mypy: allow-untyped-defs, allow-incomplete-defs
"""How the MRoPE kernel fetches a token's cos and sin.

Each pair takes them from the cache row of its own axis's position. The axis of each pair is a
constant of the kernel, so every layout runs the same code.
"""

import math

import triton
import triton.language as tl


def pack_axes(axes: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """The kernel's AXES and RUN.

    The pairs come in runs of RUN that share an axis. AXES has each run's axis in two bits,
    sixteen runs to a word.
    """
    changes = (pair for pair in range(1, len(axes)) if axes[pair] != axes[pair - 1])
    run = math.gcd(8, *changes)
    runs = axes[::run]
    words = tuple(
        sum(axis << 2 * index for index, axis in enumerate(runs[first : first + 16]))
        for first in range(0, len(runs), 16)
    )
    return words, run


@triton.jit
def widen(x):
    if x.dtype == tl.bfloat16:
        # bf16 is the top half of an fp32, and the shift is cheaper than Triton's conversion.
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def load_positions(positions, axis_stride):
    height = positions + axis_stride
    return tl.load(positions), tl.load(height), tl.load(height + axis_stride)


@triton.jit
def _row_offsets(run, positions, last_row, CACHE_STRIDE: tl.constexpr, AXES: tl.constexpr):
    word = tl.full(run.shape, AXES[0], tl.uint32)
    for i in tl.static_range(1, len(AXES)):
        word = tl.where(run >= 16 * i, tl.full(run.shape, AXES[i], tl.uint32), word)
    axis = word >> (run % 16 * 2).to(tl.uint32) & 3
    position = tl.where(axis == 0, positions[0], tl.where(axis == 1, positions[1], positions[2]))
    # Compared as unsigned, a negative position is past the end too.
    return tl.minimum(position.to(tl.uint64), last_row.to(tl.uint64)).to(tl.int64) * CACHE_STRIDE


@triton.jit
def load_angles(
    positions, cache, last_row, CACHE_STRIDE: tl.constexpr,
    AXES: tl.constexpr, RUN: tl.constexpr, PAIRS: tl.constexpr, PAIRS_PAD: tl.constexpr,
    ROWS: tl.constexpr, IN_VECTORS: tl.constexpr,
):  # fmt: skip
    """Cos and sin in fp32, for a (ROWS, PAIRS_PAD) tile.

    IN_VECTORS says that the pairs of one thread share an axis, and fill 16 bytes of the cache.
    """
    if IN_VECTORS:
        pair = tl.broadcast_to(tl.arange(0, PAIRS_PAD)[None, :], (ROWS, PAIRS_PAD))
        at = cache + _row_offsets(pair // RUN, positions, last_row, CACHE_STRIDE, AXES) + pair
        return widen(tl.load(at, pair < PAIRS, 0.0)), widen(tl.load(at + PAIRS, pair < PAIRS, 0.0))
    else:
        # One thread fetches each value, and the others get it through shared memory.
        pair = tl.arange(0, PAIRS_PAD)[None, :]
        at = cache + _row_offsets(pair // RUN, positions, last_row, CACHE_STRIDE, AXES) + pair
        cos_sin = tl.load(at + tl.arange(0, 2)[:, None] * PAIRS, pair < PAIRS, 0.0).to(tl.float32)
        return tl.split(tl.trans(cos_sin)[None, :, :])
