"""Shared attention: the contract, the launch settings, and the choice of kernel or twin."""

import math

import torch
import triton

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._chip import chip_of
from sglang_mm_resident.kernels._shared_attention.kernel import tails_kernel, tasks_kernel
from sglang_mm_resident.kernels._shared_attention.plan import MOST_ROWS, Tiling
from sglang_mm_resident.kernels._shared_attention.twin import shared_attention_twin

HEAD_SIZES = (32, 64, 128, 256)
LARGEST_GROUP = 32


def tiling_for(heads: int, kv_heads: int, head_size: int, device: torch.device) -> Tiling:
    programs = 2 * chip_of(device).multiprocessors
    keys = 32 if head_size > 128 else 64
    return Tiling(heads, kv_heads, head_size, programs, keys=keys, tail_keys=keys)


def shared_attention(
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    table: torch.Tensor,
    scale: float,
    tiling: Tiling,
    window: torch.Tensor | None = None,
) -> None:
    """Writes each row's attention over its first `lengths[row]` keys, of which it has at least one.

    `out` and `q` are (rows, heads, head_size), and `k` and `v` are (pages, page_size, kv_heads,
    head_size). `table` is `plan.table` for this tiling. Rows beyond the plan's share nothing.

    `window` picks the rows out of a larger batch, and the rest of `out` is left alone. It holds
    three int32: their first index in `q`, their first in `page_table` and `lengths`, and their
    count, which is at most `MOST_ROWS`.
    """
    rows = len(lengths) if window is None else min(len(q), len(lengths), MOST_ROWS)
    shape = (rows if window is None else len(q), tiling.heads, tiling.head_size)
    if not (q.shape == out.shape == shape and q.is_contiguous() and out.is_contiguous()):
        raise ValueError(f"q and out must be contiguous, and {shape}")
    if not k.shape[2:] == v.shape[2:] == (tiling.kv_heads, tiling.head_size):
        raise ValueError(f"k and v must have {tiling.kv_heads} heads of {tiling.head_size}")
    if k.stride() != v.stride() or k.stride(3) != 1 or page_table.stride(1) != 1:
        raise ValueError("k and v must have one layout, with adjacent lanes and adjacent pages")
    if rows > MOST_ROWS:
        raise ValueError(f"a plan holds at most {MOST_ROWS} rows, not {rows}")
    if not uses_triton(q):
        shared_attention_twin(out, q, k, v, page_table, lengths, table, scale, window)
        return
    group, most_parts = tiling.heads // tiling.kv_heads, tiling.most_parts(rows)
    parts = q.new_empty(tiling.kv_heads, most_parts, group, tiling.head_size)
    log_weights = q.new_empty(parts.shape[:-1], dtype=torch.float32)
    page_size = k.shape[1]
    arguments = (
        *(q, k, v, page_table, table, parts, log_weights, window),
        *(page_table.stride(0), most_parts, scale * math.log2(math.e)),
        *(tiling.kv_heads, group, tiling.head_size, page_size),
        *(k.stride(0), k.stride(1) if page_size > 1 else 0, k.stride(2)),
    )
    tasks_kernel[(tiling.programs,)](
        *arguments, tiling.queries, tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages
    )
    queries = max(16, triton.next_power_of_2(group))
    tails = rows * tiling.kv_heads
    if window is not None:  # it may hold few of these rows, and idle programs are not free
        tails = min(tails, 2 * tiling.programs)
    tails_kernel[(tails,)](
        out, lengths, *arguments, queries, tiling.tail_keys, num_stages=tiling.tail_stages
    )
