"""Window attention: the contract, and the choice of kernel or twin."""

import torch

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._vision_rotary.op import require_packed
from sglang_mm_resident.kernels._window_attention.launch import launch
from sglang_mm_resident.kernels._window_attention.twin import window_attention_twin

LONGEST_WINDOW = 128


def window_attention(
    qkv: torch.Tensor, cos_sin: torch.Tensor, bounds: torch.Tensor, longest: int
) -> torch.Tensor:
    """Attention within each window, after `vision_rotary`'s rotation. `qkv` is left as it is.

    Window i is rows `bounds[i]` to `bounds[i + 1]`: at most `longest`, and possibly none. The
    bounds run from 0 to the row count. Returns (rows, heads, head_size).
    """
    require_packed(qkv, cos_sin)
    if bounds.dim() != 1 or bounds.dtype != torch.int32 or not bounds.is_contiguous():
        raise ValueError(f"bounds must be a contiguous int32 vector, not {bounds.dtype}")
    if not 0 < longest <= LONGEST_WINDOW:
        raise ValueError(f"longest must be from 1 to {LONGEST_WINDOW}, not {longest}")
    if uses_triton(qkv):
        return launch(qkv, cos_sin, bounds, longest)
    return window_attention_twin(qkv, cos_sin, bounds)
