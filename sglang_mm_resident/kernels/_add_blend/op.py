"""Add and blend: the contract, and the choice of kernel or twin."""

import torch

from sglang_mm_resident.kernels._add_blend.launch import launch
from sglang_mm_resident.kernels._add_blend.twin import add_blend_twin
from sglang_mm_resident.kernels._backend import uses_triton


def add_blend(
    x: torch.Tensor, table: torch.Tensor, picks: torch.Tensor, shares: torch.Tensor
) -> None:
    """`x[i] += shares[i] @ table[picks[i]]`, in fp32. Every pick must be a row of the table."""
    for name, tensor, shape, dtype in (
        ("x", x, (len(x), x.shape[-1]), x.dtype),
        ("table", table, (len(table), x.shape[-1]), table.dtype),
        ("picks", picks, (len(x), picks.shape[-1]), torch.int32),
        ("shares", shares, tuple(picks.shape), torch.float32),
    ):
        if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_contiguous():
            raise ValueError(f"{name} must be a contiguous {dtype} {shape}, not {tensor.shape}")
    (launch if uses_triton(x) else add_blend_twin)(x, table, picks, shares)
