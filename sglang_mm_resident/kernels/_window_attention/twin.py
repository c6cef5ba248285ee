"""Rotary and window attention in plain torch."""

import itertools

import torch
from torch.nn import functional

from sglang_mm_resident.kernels._vision_rotary.twin import vision_rotary_twin


def window_attention_twin(
    qkv: torch.Tensor, cos_sin: torch.Tensor, bounds: torch.Tensor
) -> torch.Tensor:
    rotated = qkv.clone()
    vision_rotary_twin(rotated, cos_sin)
    out = torch.empty_like(qkv[:, 0])
    for start, end in itertools.pairwise(bounds.tolist()):
        q, k, v = rotated[start:end].float().permute(1, 2, 0, 3)
        out[start:end] = functional.scaled_dot_product_attention(q, k, v).transpose(0, 1)
    return out
