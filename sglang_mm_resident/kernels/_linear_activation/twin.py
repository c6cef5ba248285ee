"""The linear layer and its activation in plain torch."""

import torch
from torch.nn import functional


def linear_activation_twin(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, gated: bool
) -> torch.Tensor:
    y = functional.linear(x.float(), weight.float(), bias.float())
    if gated:
        gate, value = y.chunk(2, dim=1)
        return (functional.silu(gate) * value).to(x.dtype)
    return (y * torch.sigmoid(1.702 * y)).to(x.dtype)
