"""Launch settings of the vision rotary kernel."""

import math

import torch
import triton

from sglang_mm_resident.kernels._backend import INTERPRETING
from sglang_mm_resident.kernels._vision_rotary.kernel import vision_rotary_kernel

# One vector a thread was fastest on an H200. The interpreter wants few programs.
WARPS = 4
VECTORS = 4096 if INTERPRETING else 32 * WARPS


def launch(qkv: torch.Tensor, cos_sin: torch.Tensor) -> None:
    rows, _, heads, head_size = qkv.shape
    half = head_size // 2
    lanes = math.gcd(half, 8)
    grid = (triton.cdiv(rows * 2 * heads * half // lanes, VECTORS),)
    vision_rotary_kernel[grid](qkv, cos_sin, rows, heads, half, lanes, VECTORS, num_warps=WARPS)
