"""Launch settings of the vision rotary kernel."""

import math

import torch
import triton

from sglang_mm_resident.kernels._vision_rotary.kernel import vision_rotary_kernel

PAIRS, WARPS = 2048, 4


def launch(qkv: torch.Tensor, cos_sin: torch.Tensor) -> None:
    rows, _, heads, head_size = qkv.shape
    half = head_size // 2
    lanes = math.gcd(half, 8)
    grid = (triton.cdiv(rows * 2 * heads * half, PAIRS),)
    vision_rotary_kernel[grid](
        qkv, cos_sin, rows, heads, half, lanes, PAIRS // lanes, num_warps=WARPS
    )
