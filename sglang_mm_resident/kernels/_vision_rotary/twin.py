"""The vision rotary in plain torch."""

import torch


def vision_rotary_twin(qkv: torch.Tensor, cos_sin: torch.Tensor) -> None:
    cos, sin = cos_sin[:, :, None, None].unbind(1)
    x, y = qkv[:, :2].float().chunk(2, dim=-1)
    qkv[:, :2] = torch.cat((x * cos - y * sin, y * cos + x * sin), dim=-1)
