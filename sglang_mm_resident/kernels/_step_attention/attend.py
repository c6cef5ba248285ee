"""The inner loop: some queries' running softmax over a range of one row's keys."""

import triton
import triton.language as tl

from sglang_mm_resident.kernels._dot import dot


@triton.jit
def _widened(cached: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Bytes are FP8 e4m3, on a chip without that type: an fp16's bits, with a lower bias."""
    if cached.dtype == tl.uint8:
        bits = cached.to(tl.uint16)
        cached = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256
    return cached.to(dtype)


@triton.jit
def attend(
    queries: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    pages: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale_log2: tl.tensor,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    seen: tl.tensor,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Over keys `start` to `end`, in base 2. Each query stops at its key `seen`."""
    lane = tl.arange(0, queries.shape[1])[None, :]
    peak = tl.full([queries.shape[0]], -1e30, tl.float32)
    total = tl.zeros([queries.shape[0]], tl.float32)
    mixed = tl.zeros([queries.shape[0], queries.shape[1]], tl.float32)
    for first in tl.range(start, end, KEYS, num_stages=STAGES):
        key = first + tl.arange(0, KEYS)
        live = key < end
        page = tl.load(pages + key // PAGE, live, 0).to(tl.int64)
        at = (page * PAGE_STRIDE + key % PAGE * SLOT_STRIDE)[:, None] + lane
        keys, values = tl.load(k + at, live[:, None], 0.0), tl.load(v + at, live[:, None], 0.0)
        keys, values = _widened(keys, queries.dtype), _widened(values, queries.dtype)
        visible = key[None, :] < tl.minimum(seen, end)[:, None]
        scores = tl.where(visible, dot(queries, keys.T) * scale_log2, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        mixed = dot(weights.to(values.dtype), values, mixed * fade[:, None])
        peak, total = higher, total * fade + tl.sum(weights, 1)
    return peak, total, mixed
