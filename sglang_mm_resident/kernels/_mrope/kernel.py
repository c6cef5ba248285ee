# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment,var-annotated"
# ruff: noqa: RUF005
"""The MRoPE Triton kernel: one program a token.

A token's heads form one list, q's from 0 and k's from K_FIRST, which is cut into tiles of ROWS
heads. A head's lanes are cut into spans. With neox pairing and half of the lanes rotating:

    | span 0: each pair's a | span 1: each pair's b | spans 2 and 3: lanes that do not rotate |

A thread holds the same 16 bytes of each span, so it has both members of its pairs. With GPT-J
pairing the two are neighbours, and one span has all the rotary lanes. The other lanes are read
only if the norm or the KV write needs them.

All loads come before all stores, so that the loads overlap: the compiler cannot move a load
above a store to the same tensor.
"""

import triton
import triton.language as tl

from sglang_mm_resident.kernels._mrope.angles import load_angles, load_positions, widen


@triton.jit
def _q_or_k(of_q, of_k, FIRST: tl.constexpr, ROWS: tl.constexpr, K_FIRST: tl.constexpr):
    """For the tile that starts at head FIRST: `of_q` in q's rows, and `of_k` in k's.

    Pass whole tiles of pointers. Choosing between two base pointers would lose their alignment.
    """
    if FIRST + ROWS <= K_FIRST:
        return of_q
    elif FIRST >= K_FIRST:
        return of_k
    else:
        return tl.where(FIRST + tl.arange(0, ROWS)[:, None] < K_FIRST, of_q, of_k)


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


# These arguments change while serving, so Triton must not compile a variant for their values.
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
    K_FIRST: tl.constexpr, EARLY_LAUNCH: tl.constexpr,
):  # fmt: skip
    """SPANS has the first lane of each span, and how many of its lanes are in use."""
    HEADS: tl.constexpr = K_FIRST + K_HEADS
    NORM: tl.constexpr = q_weight is not None
    # The 64-bit products below are cheaper when the compiler knows that these are not negative.
    tl.assume(q_stride >= 0)
    tl.assume(k_stride >= 0)
    tl.assume(axis_stride >= 0)
    tl.assume(token_stride >= 0)
    tl.assume(last_row >= 0)
    token = tl.program_id(0).to(tl.int64)
    q += token * q_stride
    k += token * k_stride - K_FIRST * HEAD
    row = tl.arange(0, ROWS)[:, None]
    WIDTH: tl.constexpr = PAIRS_PAD if NEOX else 2 * PAIRS_PAD
    lane = tl.broadcast_to(tl.arange(0, WIDTH)[None, :], (ROWS, WIDTH))
    offsets = row * HEAD + lane

    if EARLY_LAUNCH:
        # The kernel before this one may still be writing any input, so no load may precede this.
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    # First, because cos and sin cannot be fetched until these arrive.
    positions = load_positions(positions + token * token_stride, axis_stride)
    masks, q_weights, k_weights = (), (), ()
    for span in tl.static_range(len(SPANS)):
        masks += (lane < SPANS[span][1],)
        if NORM:
            # Loading a copy for every row is faster than sharing one through shared memory.
            q_weights += (tl.load(q_weight + lane + SPANS[span][0], masks[span], 0.0),)
            k_weights += (tl.load(k_weight + lane + SPANS[span][0], masks[span], 0.0),)

    starts, used, loaded = (), (), ()
    for first in tl.static_range(0, HEADS, ROWS):
        start = _q_or_k(q + offsets, k + offsets, first, ROWS, K_FIRST) + first * HEAD
        starts += (start,)
        used += (first + row < (Q_HEADS if first + ROWS <= K_FIRST else HEADS),)
        for span in tl.static_range(len(SPANS)):
            loaded += (tl.load(start + SPANS[span][0], masks[span] & used[first // ROWS], 0.0),)
    if V_WIDTH > 0:
        slot = tl.load(slots + token * slot_stride).to(tl.int64)
        live = (slot > 0) & (slot < slot_count)
        key_buffer += slot * KEY_STRIDE - K_FIRST * HEAD
        v_lane = tl.arange(0, V_PAD)
        values = tl.load(v + token * v_stride + v_lane, v_lane < V_WIDTH)
    cos, sin = load_angles(
        positions, cache, last_row, CACHE_STRIDE, AXES, RUN, PAIRS, PAIRS_PAD, ROWS,
        NEOX and q.dtype == cache.dtype and RUN >= 8,
    )  # fmt: skip

    for first in tl.static_range(0, HEADS, ROWS):
        parts, weights = (), ()
        for span in tl.static_range(len(SPANS)):
            parts += (widen(loaded[first // ROWS * len(SPANS) + span]),)
            if NORM:
                of_q, of_k = widen(q_weights[span]), widen(k_weights[span])
                weights += (_q_or_k(of_q, of_k, first, ROWS, K_FIRST),)
        if NORM:
            parts = _normalise(parts, weights, eps, HEAD)
        parts = _rotate(parts, cos, sin, NEOX)
        for span in tl.static_range(len(SPANS)):
            mask = masks[span] & used[first // ROWS]
            if NORM or SPANS[span][0] < 2 * PAIRS:
                tl.store(starts[first // ROWS] + SPANS[span][0], parts[span], mask)
            if V_WIDTH > 0 and first + ROWS > K_FIRST:
                at = key_buffer + offsets + (first * HEAD + SPANS[span][0])
                tl.store(at, parts[span], mask & (first + row >= K_FIRST) & live)
    if V_WIDTH > 0:
        tl.store(value_buffer + slot * VALUE_STRIDE + v_lane, values, live & (v_lane < V_WIDTH))
