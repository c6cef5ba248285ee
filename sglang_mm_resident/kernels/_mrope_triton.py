"""The MRoPE Triton kernel."""

import functools
import os
import torch
import triton
import triton.language as tl

from sglang_mm_resident.kernels._mrope_call import Geometry, Tensors


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask=mask).to(tl.float32)


@triton.jit
def _mrope_heads(
    q, k, FIRST: tl.constexpr, Q_HEADS: tl.constexpr, HEAD: tl.constexpr, ROWS: tl.constexpr
):
    head = FIRST + tl.arange(0, ROWS)[:, None]
    if FIRST + ROWS <= Q_HEADS:
        start = q + head * HEAD
    elif FIRST >= Q_HEADS:
        start = k + (head - Q_HEADS) * HEAD
    else:
        start = tl.where(head < Q_HEADS, q, k - Q_HEADS * HEAD) + head * HEAD
    return start


@triton.jit(
    do_not_specialize=["axis_stride", "token_stride", "last_position", "slot_stride", "slot_count"],
    do_not_specialize_on_alignment=["positions", "slots"],
)
def _mrope_kernel(
    q, k, positions, cache, q_weight, k_weight, v, key_buffer, value_buffer, slots,
    q_stride, k_stride, axis_stride, token_stride, cache_stride, last_position, eps,
    v_stride, key_stride, value_stride, slot_stride, slot_count,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HEAD: tl.constexpr, PAIRS: tl.constexpr,
    AXES: tl.constexpr, NEOX: tl.constexpr, V_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, PAIRS_PAD: tl.constexpr, REST_PAD: tl.constexpr, V_PAD: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = Q_HEADS + K_HEADS
    TILES: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    NORM: tl.constexpr = q_weight is not None
    token = tl.program_id(0).to(tl.int64)
    q += token * q_stride
    k += token * k_stride

    column = tl.arange(0, 2 * PAIRS_PAD)
    pair = column // 2
    word = tl.full(pair.shape, AXES[0], tl.uint64)
    for i in tl.static_range(1, len(AXES)):
        word = tl.where(pair >= 32 * i, tl.full(pair.shape, AXES[i], tl.uint64), word)
    axis = (word >> (pair % 32 * 2).to(tl.uint64)).to(tl.int32) & 3
    position = tl.load(positions + token * token_stride + axis.to(tl.int64) * axis_stride)
    position = tl.minimum(tl.maximum(position, 0), last_position).to(tl.int32)
    angles = tl.load(
        cache + position.to(tl.int64) * cache_stride + (column % 2 * PAIRS + pair),
        mask=pair < PAIRS,
        other=0.0,
    )
    cos, sin = tl.split(tl.reshape(angles.to(tl.float32), (1, PAIRS_PAD, 2)))

    lane = tl.arange(0, PAIRS_PAD if NEOX else 2 * PAIRS_PAD)[None, :]
    in_lane = lane < (PAIRS if NEOX else 2 * PAIRS)
    rest = 2 * PAIRS + tl.arange(0, max(REST_PAD, 1))[None, :]
    row = tl.arange(0, ROWS)[:, None]
    if V_WIDTH:
        slot = tl.load(slots + token * slot_stride).to(tl.int64)
        live = (slot > 0) & (slot < slot_count)
        v_lane = tl.arange(0, V_PAD)
        values = tl.load(v + token * v_stride + v_lane, mask=v_lane < V_WIDTH)

    tiles = ()
    for tile in tl.static_range(TILES):
        head = tile * ROWS + row
        start = _mrope_heads(q, k, tile * ROWS, Q_HEADS, HEAD, ROWS)
        mask = (head < HEADS) & in_lane
        a = tl.load(start + lane, mask=mask, other=0.0).to(tl.float32)
        b = a
        c = a
        if NEOX:
            b = tl.load(start + PAIRS + lane, mask=mask, other=0.0).to(tl.float32)
        if REST_PAD:
            c = tl.load(start + rest, mask=(head < HEADS) & (rest < HEAD), other=0.0).to(tl.float32)
        if NORM:
            squares = tl.sum(a * a + b * b if NEOX else a * a, 1, keep_dims=True)
            if REST_PAD:
                squares += tl.sum(c * c, 1, keep_dims=True)
            scale = tl.rsqrt(squares * (1.0 / HEAD) + eps)
            a *= scale * tl.where(
                head < Q_HEADS, _load(q_weight + lane, in_lane), _load(k_weight + lane, in_lane)
            )
            if NEOX:
                b *= scale * tl.where(
                    head < Q_HEADS,
                    _load(q_weight + PAIRS + lane, in_lane),
                    _load(k_weight + PAIRS + lane, in_lane),
                )
            if REST_PAD:
                c *= scale * tl.where(
                    head < Q_HEADS,
                    _load(q_weight + rest, rest < HEAD),
                    _load(k_weight + rest, rest < HEAD),
                )
        tiles += ((start, a, b, c),)

    for tile in tl.static_range(TILES):
        head = tile * ROWS + row
        start, a, b, c = tiles[tile]
        if not NEOX:
            a, b = tl.split(tl.reshape(a, (ROWS, PAIRS_PAD, 2)))
        a, b = a * cos - b * sin, b * cos + a * sin
        if not NEOX:
            a = tl.reshape(tl.join(a, b), (ROWS, 2 * PAIRS_PAD))
        mask = head < HEADS
        tl.store(start + lane, a, mask=mask & in_lane)
        if NEOX:
            tl.store(start + PAIRS + lane, b, mask=mask & in_lane)
        if NORM and REST_PAD:
            tl.store(start + rest, c, mask=mask & (rest < HEAD))
        if V_WIDTH and (tile + 1) * ROWS > Q_HEADS:
            start = key_buffer + slot * key_stride + (head - Q_HEADS) * HEAD
            mask = mask & (head >= Q_HEADS) & live
            tl.store(start + lane, a, mask=mask & in_lane)
            if NEOX:
                tl.store(start + PAIRS + lane, b, mask=mask & in_lane)
            if REST_PAD:
                tl.store(start + rest, c, mask=mask & (rest < HEAD))
    if V_WIDTH:
        tl.store(
            value_buffer + slot * value_stride + v_lane, values, mask=live & (v_lane < V_WIDTH)
        )


WARPS = 2


def _constants(g: Geometry):
    pairs = len(g.axes)
    pad = triton.next_power_of_2(pairs)
    words = tuple(
        sum(a << 2 * i for i, a in enumerate(g.axes[s : s + 32])) for s in range(0, pad, 32)
    )
    rows = max(1, WARPS * 32 * 16 // g.dtype.itemsize // (pad if g.neox else 2 * pad))
    rows = min(rows, triton.next_power_of_2(g.q_heads + g.k_heads))
    rest = g.head_size - 2 * pairs if g.norm or g.v_width else 0
    return (
        g.q_heads,
        g.k_heads,
        g.head_size,
        pairs,
        words,
        g.neox,
        g.v_width,
        rows,
        pad,
        rest and triton.next_power_of_2(rest),
        triton.next_power_of_2(g.v_width),
    )


def rotate(t: Tensors, geometry: Geometry, norm_eps: float) -> None:
    ps = t.positions.stride()
    if len(ps) == 1:
        ps = (0, *ps)
    kv = (None,) * 5
    if t.slots is not None:
        kv = (
            t.v.stride(0),
            t.key_buffer.stride(0),
            t.value_buffer.stride(0),
            t.slots.stride(0),
            t.key_buffer.shape[0],
        )
    _mrope_kernel[(t.q.shape[0],)](
        *t,
        t.q.stride(0),
        t.k.stride(0),
        *ps,
        t.cos_sin_cache.stride(0),
        t.cos_sin_cache.shape[0] - 1,
        float(norm_eps),
        *kv,
        *_constants(geometry),
        num_warps=WARPS,
    )
