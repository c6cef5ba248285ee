"""Chooses between a Triton kernel and its torch twin."""

import os

import torch

# Triton reads this when a kernel is defined, so it cannot change after import.
INTERPRETING = os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


def uses_triton(tensor: torch.Tensor) -> bool:
    return INTERPRETING or tensor.is_cuda


def backend_name(tensor: torch.Tensor) -> str:
    return "triton" if uses_triton(tensor) else "torch"
