"""A step's attention: the contract, the launch settings, and the choice of kernel or twin."""

import math

import torch
import triton

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._checks import require
from sglang_mm_resident.kernels._chip import Chip, chip_of
from sglang_mm_resident.kernels._step_attention.kernel import join_kernel, tiles_kernel
from sglang_mm_resident.kernels._step_attention.plan import Tiling
from sglang_mm_resident.kernels._step_attention.step import Step, most_parts, most_tiles
from sglang_mm_resident.kernels._step_attention.twin import step_attention_twin

HEAD_SIZES, LARGEST_GROUP = (32, 64, 128, 256), 32
CACHE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)  # or that of the queries
_NARROW_STAGES = 5  # for a tile of one decode row, whose queries take little room
_PARTS = 16  # that a program joins at a time


def tiling_for(heads: int, kv_heads: int, head_size: int, chip: Chip) -> Tiling:
    """Blocks of keys are as large and as many as leave room for two programs a multiprocessor."""
    keys, stages = (64, 5) if head_size <= 128 and chip.has_large_shared_memory else (32, 3)
    return Tiling(heads, kv_heads, head_size, 2 * chip.multiprocessors, keys, stages)


def step_attention(
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    step: Step,
    scale: float,
    value_scale: float = 1.0,
) -> None:
    """Writes each token's attention over its row's keys, up to its own. `step` has been `cut`.

    `out` and `q` are (tokens, heads, head_size), and any tokens beyond the rows' are zeroed.
    `k` and `v` are (pages, page_size, kv_heads, head_size).
    """
    tiling, rows, tokens = step.tiling, step.most_rows, len(q)
    heads, kv_heads, size = tiling.heads, tiling.kv_heads, tiling.head_size
    if tokens > len(step.first_parts):
        raise ValueError(f"the step has room for {len(step.first_parts)} tokens, not {tokens}")
    require("q", q, (tokens, heads, size), strided=1)
    require("out", out, (tokens, heads, size))
    require("k", k, ("pages", step.page_size, kv_heads, size), (q.dtype, *CACHE_DTYPES), strided=3)
    if (k.shape, k.stride(), k.dtype) != (v.shape, v.stride(), v.dtype):
        raise ValueError("k and v must have one layout and one dtype")
    if not uses_triton(q):
        step_attention_twin(out, q, k, v, step, scale, value_scale)
        return
    if k.dtype == torch.float8_e4m3fn and not chip_of(q.device).has_e4m3:
        k, v = k.view(torch.uint8), v.view(torch.uint8)
    parts = q.new_empty(most_parts(tiling, rows, tokens), heads, size)
    log_weights = q.new_empty(parts.shape[:-1], dtype=torch.float32)
    group, scratch = heads // kv_heads, (step.first_parts, parts, log_weights)
    # Only the device knows how many tiles there are, and idle programs are not free.
    programs = min(most_tiles(tiling, rows, tokens) * kv_heads, 2 * tiling.programs)
    tiles_kernel[(programs,)](
        *(out, q, k, v, step.pages, step.counts, step.tiles, step.ranked, *scratch),
        *(step.pages.stride(0), q.stride(0), scale * math.log2(math.e), value_scale),
        *(kv_heads, group, size, step.page_size),
        *(k.stride(0), k.stride(1) if step.page_size > 1 else 0, k.stride(2)),
        *(max(16, triton.next_power_of_2(group)), _NARROW_STAGES),
        *(tiling.queries, tiling.stages, tiling.keys),
    )
    join_kernel[(min(tokens * heads, 4 * tiling.programs),)](
        out, step.counts, step.joins, *scratch, tokens, heads, size, _PARTS, num_warps=2
    )
