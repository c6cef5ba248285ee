"""The add and the norm in plain torch."""

import torch
from torch.nn import functional


def add_norm_twin(
    residual: torch.Tensor,
    update: torch.Tensor | None,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    eps: float,
    offset: torch.Tensor | None = None,
) -> torch.Tensor:
    x = residual.float()
    if update is not None:
        x = x + update
        residual.copy_(x)
    if offset is not None:
        x = x + offset
    if bias is None:
        x = functional.rms_norm(x, weight.shape, weight.float(), eps)
    else:
        x = functional.layer_norm(x, weight.shape, weight.float(), bias.float(), eps)
    return x.to(residual.dtype)
