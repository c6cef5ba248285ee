"""A linear layer and its activation: the contract, and the choice of kernel or twin."""

import torch

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._linear_activation.launch import launch
from sglang_mm_resident.kernels._linear_activation.twin import linear_activation_twin


def supports(weight: torch.Tensor, gated: bool) -> bool:
    """The tiles fit Hopper in 16 bits. A descriptor needs rows that are multiples of 16 bytes."""
    if weight.is_cuda:
        hopper = torch.cuda.get_device_capability(weight.device)[0] == 9 and not torch.version.hip
        if not hopper or weight.itemsize != 2:
            return False
    return _aligned(weight, gated)


def linear_activation(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, gated: bool
) -> torch.Tensor:
    """QuickGELU of `x @ weight.T + bias`; or, if `gated`, SiLU of its left half times its right."""
    if weight.dim() != 2 or not _aligned(weight, gated):
        raise ValueError(f"weight must be contiguous, with widths that 8 divides: {weight.shape}")
    if x.shape[1:] != weight.shape[1:] or x.dtype != weight.dtype or not x.is_contiguous():
        raise ValueError(f"x must be contiguous, with weight's dtype and width: {x.shape}")
    if bias.shape != weight.shape[:1] or not bias.is_contiguous():
        raise ValueError(f"bias must be a contiguous ({len(weight)},), not {bias.shape}")
    return (launch if uses_triton(x) else linear_activation_twin)(x, weight, bias, gated)


def _aligned(weight: torch.Tensor, gated: bool) -> bool:
    outputs, inputs = weight.shape
    return weight.is_contiguous() and not (outputs % (16 if gated else 8) or inputs % 8)
