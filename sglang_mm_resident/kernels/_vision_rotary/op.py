"""The vision rotary: its contract, and the choice of kernel or twin."""

import torch

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._vision_rotary.launch import launch
from sglang_mm_resident.kernels._vision_rotary.twin import vision_rotary_twin


def vision_rotary(qkv: torch.Tensor, cos_sin: torch.Tensor) -> None:
    """Rotates q and k in place, in fp32. Lane i of a head pairs with lane i + head_size / 2.

    `qkv` is (rows, 3, heads, head_size). `cos_sin` is fp32, (rows, 2, head_size / 2).
    """
    require_packed(qkv, cos_sin)
    if len(qkv):
        (launch if uses_triton(qkv) else vision_rotary_twin)(qkv, cos_sin)


def require_packed(qkv: torch.Tensor, cos_sin: torch.Tensor) -> None:
    shape = qkv.shape
    if len(shape) != 4 or shape[1] != 3 or shape[3] % 2 or not qkv.is_contiguous():
        raise ValueError(f"qkv must be a contiguous (rows, 3, heads, even size), not {shape}")
    wanted = (shape[0], 2, shape[3] // 2)
    if cos_sin.shape != wanted or cos_sin.dtype != torch.float32 or not cos_sin.is_contiguous():
        raise ValueError(f"cos_sin must be a contiguous fp32 {wanted}, not {cos_sin.shape}")
