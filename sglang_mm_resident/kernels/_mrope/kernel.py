# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"
# ruff: noqa: RUF005
"""The MRoPE Triton kernel: one program a token.

The heads of q, then of k, form one list that is cut into tiles of ROWS heads, so that only the
last tile has idle threads. A tile is read in spans of equal width: the two halves of the rotary
lanes (with GPT-J pairing, those lanes whole), then the lanes that do not rotate, if the norm or
the KV write needs them. A thread holds the same 128 bits of each span, and so has both members
of its pairs. Everything is loaded before anything is stored, because the compiler may not move
a load above a store to the same tensor.
"""

import triton
import triton.language as tl

from sglang_mm_resident.kernels._mrope.angles import load_angles, widen


@triton.jit
def _q_or_k(of_q, of_k, FIRST: tl.constexpr, ROWS: tl.constexpr, Q_HEADS: tl.constexpr):
    """For each head of the tile that starts at head FIRST, whichever of the two belongs to it.

    Give it whole tiles of pointers: choosing between bare ones would lose their alignment.
    """
    if FIRST + ROWS <= Q_HEADS:
        return of_q
    elif FIRST >= Q_HEADS:
        return of_k
    else:
        return tl.where(FIRST + tl.arange(0, ROWS)[:, None] < Q_HEADS, of_q, of_k)


@triton.jit
def _normalise(parts, weights, eps, HEAD: tl.constexpr):
    squares = parts[0] * parts[0]
    for span in tl.static_range(1, len(parts)):
        squares += parts[span] * parts[span]
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) * (1.0 / HEAD) + eps)
    scaled = ()
    for span in tl.static_range(len(parts)):
        scaled += (parts[span] * scale * weights[span],)
    return scaled


@triton.jit
def _rotate(parts, cos, sin, NEOX: tl.constexpr):
    if NEOX:
        a, b = parts[0], parts[1]
        return (a * cos - b * sin, b * cos + a * sin) + parts[2:]
    else:
        a, b = tl.split(tl.reshape(parts[0], (parts[0].shape[0], cos.shape[1], 2)))
        turned = tl.join(a * cos - b * sin, b * cos + a * sin)
        return (tl.reshape(turned, parts[0].shape),) + parts[1:]


# These vary with the token count or while serving, and must not cause a new compilation.
@triton.jit(
    do_not_specialize=["axis_stride", "token_stride", "last_row", "slot_stride", "slot_count"],
    do_not_specialize_on_alignment=["positions", "slots"],
)
def mrope_kernel(
    q, k, positions, cache, q_weight, k_weight, v, key_buffer, value_buffer, slots,
    q_stride, k_stride, axis_stride, token_stride, CACHE_STRIDE: tl.constexpr, last_row, eps,
    v_stride, KEY_STRIDE: tl.constexpr, VALUE_STRIDE: tl.constexpr, slot_stride, slot_count,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HEAD: tl.constexpr, PAIRS: tl.constexpr,
    AXES: tl.constexpr, RUN: tl.constexpr, NEOX: tl.constexpr, V_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, PAIRS_PAD: tl.constexpr, SPANS: tl.constexpr, V_PAD: tl.constexpr,
):  # fmt: skip
    """SPANS has the first lane of each span, and how many of its lanes are in use."""
    HEADS: tl.constexpr = Q_HEADS + K_HEADS
    NORM: tl.constexpr = q_weight is not None
    # Knowing the sign, the compiler needs one instruction for a 64-bit product.
    tl.assume(q_stride >= 0)
    tl.assume(k_stride >= 0)
    tl.assume(axis_stride >= 0)
    tl.assume(token_stride >= 0)
    tl.assume(last_row >= 0)
    token = tl.program_id(0).to(tl.int64)
    q += token * q_stride
    k += token * k_stride - Q_HEADS * HEAD
    row = tl.arange(0, ROWS)[:, None]
    WIDTH: tl.constexpr = PAIRS_PAD if NEOX else 2 * PAIRS_PAD
    lane = tl.broadcast_to(tl.arange(0, WIDTH)[None, :], (ROWS, WIDTH))
    offsets = row * HEAD + lane

    masks, q_weights, k_weights = (), (), ()
    for span in tl.static_range(len(SPANS)):
        masks += (lane < SPANS[span][1],)
        if NORM:
            # Loaded in the shape of a tile, they need no trip through shared memory.
            q_weights += (tl.load(q_weight + lane + SPANS[span][0], masks[span], 0.0),)
            k_weights += (tl.load(k_weight + lane + SPANS[span][0], masks[span], 0.0),)

    starts, loaded = (), ()
    for first in tl.static_range(0, HEADS, ROWS):
        start = _q_or_k(q + offsets, k + offsets, first, ROWS, Q_HEADS) + first * HEAD
        starts += (start,)
        for span in tl.static_range(len(SPANS)):
            loaded += (tl.load(start + SPANS[span][0], masks[span] & (first + row < HEADS), 0.0),)
    if V_WIDTH > 0:
        slot = tl.load(slots + token * slot_stride).to(tl.int64)
        live = (slot > 0) & (slot < slot_count)
        key_buffer += slot * KEY_STRIDE - Q_HEADS * HEAD
        v_lane = tl.arange(0, V_PAD)
        values = tl.load(v + token * v_stride + v_lane, v_lane < V_WIDTH)
    positions += token * token_stride
    cos, sin = load_angles(
        positions, axis_stride, cache, last_row, CACHE_STRIDE, AXES, RUN, PAIRS, PAIRS_PAD, ROWS,
        NEOX and q.dtype == cache.dtype,
    )  # fmt: skip

    for first in tl.static_range(0, HEADS, ROWS):
        parts, weights = (), ()
        for span in tl.static_range(len(SPANS)):
            parts += (widen(loaded[first // ROWS * len(SPANS) + span]),)
            if NORM:
                of_q, of_k = widen(q_weights[span]), widen(k_weights[span])
                weights += (_q_or_k(of_q, of_k, first, ROWS, Q_HEADS),)
        if NORM:
            parts = _normalise(parts, weights, eps, HEAD)
        parts = _rotate(parts, cos, sin, NEOX)
        for span in tl.static_range(len(SPANS)):
            mask = masks[span] & (first + row < HEADS)
            if NORM or SPANS[span][0] < 2 * PAIRS:
                tl.store(starts[first // ROWS] + SPANS[span][0], parts[span], mask)
            if V_WIDTH > 0 and first + ROWS > Q_HEADS:
                at = key_buffer + offsets + (first * HEAD + SPANS[span][0])
                tl.store(at, parts[span], mask & (first + row >= Q_HEADS) & live)
    if V_WIDTH > 0:
        tl.store(value_buffer + slot * VALUE_STRIDE + v_lane, values, live & (v_lane < V_WIDTH))
