# mypy: allow-untyped-defs, allow-incomplete-defs
"""How the MRoPE kernel fetches a token's cos and sin, in a few loads for any layout."""

import math

import triton
import triton.language as tl


def pack_axes(axes: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """The kernel's AXES and RUN: the axis of every RUN pairs, sixteen to a 32-bit word."""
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
        # One instruction an element, where a plain conversion takes one and a half.
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def _cache_row(run, positions, axis_stride, last_row, AXES: tl.constexpr):
    word = tl.full(run.shape, AXES[0], tl.uint32)
    for i in tl.static_range(1, len(AXES)):
        word = tl.where(run >= 16 * i, tl.full(run.shape, AXES[i], tl.uint32), word)
    axis = (word >> (run % 16 * 2).to(tl.uint32) & 3).to(tl.int64)
    position = tl.load(positions + axis * axis_stride)
    # Compared as unsigned, a negative position is past the end too.
    return tl.minimum(position.to(tl.uint64), last_row.to(tl.uint64)).to(tl.int64)


@triton.jit
def load_angles(
    positions, axis_stride, cache, last_row, CACHE_STRIDE: tl.constexpr,
    AXES: tl.constexpr, RUN: tl.constexpr, PAIRS: tl.constexpr, PAIRS_PAD: tl.constexpr,
    ROWS: tl.constexpr, LIKE_A_HEAD: tl.constexpr,
):  # fmt: skip
    """Cos and sin in fp32, for a (ROWS, PAIRS_PAD) tile.

    LIKE_A_HEAD says that a cache row has the dtype and the two halves of a head.
    """
    VECTOR: tl.constexpr = 128 // cache.dtype.element_ty.primitive_bitwidth
    if LIKE_A_HEAD and RUN >= VECTOR and PAIRS_PAD >= VECTOR:
        # All of a thread's pairs are on one axis, so it loads its own 128 bits of each.
        first = VECTOR * tl.arange(0, PAIRS_PAD // VECTOR)[None, :, None]
        row = _cache_row(first // RUN, positions, axis_stride, last_row, AXES)
        pair = first + tl.arange(0, VECTOR)[None, None, :]
        pair = tl.broadcast_to(pair, (ROWS, PAIRS_PAD // VECTOR, VECTOR))
        at = cache + row * CACHE_STRIDE + pair
        cos = tl.reshape(tl.load(at, pair < PAIRS, 0.0), (ROWS, PAIRS_PAD))
        sin = tl.reshape(tl.load(at + PAIRS, pair < PAIRS, 0.0), (ROWS, PAIRS_PAD))
        return widen(cos), widen(sin)
    else:
        # Each value is fetched by one thread, and shared memory hands it to the others.
        pair = tl.arange(0, PAIRS_PAD)[None, :]
        # Hiding the runs keeps a thread on the pairs whose position it has loaded.
        run = tl.max_constancy(pair // RUN, [1, 1])
        row = _cache_row(run, positions, axis_stride, last_row, AXES)
        # Cos and sin as one load: Triton repeats in every thread any load smaller than the program.
        at = cache + row * CACHE_STRIDE + pair + tl.arange(0, 2)[:, None] * PAIRS
        cos_sin = tl.load(at, pair < PAIRS, 0.0).to(tl.float32)
        return tl.split(tl.trans(cos_sin)[None, :, :])
