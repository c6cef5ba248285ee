"""Judges the answers of a server with block FP8 weights or an FP8 cache."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from bench.harness.fp8 import BLOCK, FP8, LARGEST, TWIN, is_quantised
from bench.harness.judge import Judge


def _rounded(activations: torch.Tensor) -> torch.Tensor:
    groups = activations.float().unflatten(-1, (-1, BLOCK))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / LARGEST
    return ((groups / scales).to(FP8).float() * scales).flatten(-2).to(activations.dtype)


def _experts(
    module: Any, hidden: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    gate, up = (_rounded(hidden) @ module.gate_up_proj.mT).chunk(2, dim=-1)
    outputs = _rounded(functional.silu(gate) * up) @ module.down_proj.mT  # expert, token, lane
    picked = outputs[chosen, torch.arange(len(hidden))[:, None]]
    return (picked * shares[..., None]).sum(1).to(hidden.dtype)


class Fp8Judge(Judge):
    """Expects float32's answer, within what Transformers strays when it rounds as FP8 servers do.

    They round the input of each quantised product, and with `kv_cache` the keys and values.
    """

    def __init__(self, model: Path, dtype: str = "bfloat16", kv_cache: bool = False) -> None:
        quantised = (model / TWIN).exists()
        super().__init__(model / TWIN if quantised else model, dtype)
        assert self._rounding is not None, "FP8 servers compute in half precision"
        for name, module in self._rounding.named_modules():
            if quantised and name.endswith(".experts"):
                module.forward = functools.partial(_experts, module)
            elif quantised and is_quantised(name):
                module.register_forward_pre_hook(lambda _, inputs: _rounded(*inputs))
            # Keys are rounded before their rotation here, and after it there: as much either way.
            if kv_cache and "visual" not in name and name.endswith((".k_proj", ".v_proj")):
                module.register_forward_hook(lambda _, __, out: out.to(FP8).to(out.dtype))
