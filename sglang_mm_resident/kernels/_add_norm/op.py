"""Add and norm: the contract, and the choice of kernel or twin."""

import torch

from sglang_mm_resident.kernels._add_norm.launch import launch
from sglang_mm_resident.kernels._add_norm.twin import add_norm_twin
from sglang_mm_resident.kernels._backend import uses_triton


def add_norm(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    offset: torch.Tensor | None = None,
) -> torch.Tensor:
    """Adds `update` to `residual` in place, and returns the norm of the unrounded sum.

    Both are (rows, width). With a bias the norm is LayerNorm; without one, RMSNorm.
    `offset` is added to every row for the norm alone, and is not stored.
    """
    shape = residual.shape
    for name, tensor, wanted in (
        ("residual", residual, shape[-2:]),
        ("update", update, shape),
        ("weight", weight, shape[1:]),
        ("bias", bias, shape[1:]),
        ("offset", offset, shape[1:]),
    ):
        if tensor is not None and (tensor.shape != wanted or not tensor.is_contiguous()):
            raise ValueError(f"{name} must be a contiguous {tuple(wanted)}, not {tensor.shape}")
    run = launch if uses_triton(residual) else add_norm_twin
    return run(residual, update, weight, bias, eps, offset)
