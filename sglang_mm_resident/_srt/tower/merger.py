"""Turns each cell of patches into one token. The norm is ours, and the layers are SGLang's."""

from typing import Any

import torch

from sglang_mm_resident._srt.tower.residual import Residual


def norm_of(merger: Any) -> Any:
    return merger.ln_q if hasattr(merger, "ln_q") else merger.norm


def merge(merger: Any, x: Residual) -> torch.Tensor:
    cells = x.normed(norm_of(merger)).view(-1, merger.hidden_size)
    if getattr(merger, "disable_merger_proj", False):
        return cells
    listed = getattr(merger, "mlp", None)
    first, activation, last = listed or (merger.linear_fc1, merger.act_fn, merger.linear_fc2)
    return last(activation(first(cells)[0]))[0]
