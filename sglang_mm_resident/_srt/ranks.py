"""Tensor-parallel ranks must take the same steps."""

import torch
from sglang.srt.runtime_context import get_parallel


def agreed(steps: int) -> int:
    """Each rank has its own clock, so the first one's decides."""
    ranks = get_parallel().tp_group
    if ranks.world_size == 1:
        return steps
    shared = torch.tensor([steps], device="cpu")
    torch.distributed.broadcast(shared, ranks.ranks[0], ranks.cpu_group)
    return int(shared)


def why_out_of_step() -> str | None:
    ranks = get_parallel()
    apart = ranks.pp_size > 1 or ranks.attn_tp_size != ranks.tp_size
    return "ranks that share the model run different steps" if apart else None
