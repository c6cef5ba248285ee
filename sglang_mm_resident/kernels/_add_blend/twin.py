"""The blend and the add in plain torch."""

import torch
from torch.nn import functional


def add_blend_twin(
    x: torch.Tensor, table: torch.Tensor, picks: torch.Tensor, shares: torch.Tensor
) -> None:
    blend = functional.embedding_bag(picks, table.float(), mode="sum", per_sample_weights=shares)
    x.copy_(blend + x)
