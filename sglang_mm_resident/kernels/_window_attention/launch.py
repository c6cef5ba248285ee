"""Launch settings of the window attention kernel."""

import math

import torch
import triton

from sglang_mm_resident.kernels._window_attention.kernel import window_attention_kernel

WARPS = 4


def split(half: int) -> tuple[int, int]:
    """Two powers of two that cover `half` lanes. The second may be 0."""
    main = max(16, 1 << (half.bit_length() - 1))
    return main, max(8, triton.next_power_of_2(half - main)) if half > main else 0


def launch(
    qkv: torch.Tensor, cos_sin: torch.Tensor, bounds: torch.Tensor, longest: int
) -> torch.Tensor:
    rows, _, heads, head_size = qkv.shape
    out = qkv.new_empty(rows, heads, head_size)
    window_attention_kernel[((len(bounds) - 1) * heads,)](
        *(qkv, cos_sin, bounds, out, math.log2(math.e) / math.sqrt(head_size)),
        *(heads, head_size // 2, max(16, triton.next_power_of_2(longest)), *split(head_size // 2)),
        num_warps=WARPS,
    )
    return out
