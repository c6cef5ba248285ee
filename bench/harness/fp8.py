"""Block FP8, as Qwen publishes it: how a checkpoint is stored, and how its answers are judged."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from .judge import Judge

_BLOCK = 128
_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max
_UNQUANTISED = (
    *("lm_head", "visual", "mlp.gate", "mlp.shared_expert_gate", "mtp.fc"),
    *("linear_attn.conv1d", "linear_attn.in_proj_a", "linear_attn.in_proj_b"),
)
CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [_BLOCK, _BLOCK],
    "modules_to_not_convert": list(_UNQUANTISED),
}
TWIN = "dequantised"  # a folder in the checkpoint: the same model in float32, for the judge

Weights = dict[str, torch.Tensor]


def _is_quantised(name: str) -> bool:
    return "_proj" in name and not any(f".{part}." in f".{name}." for part in _UNQUANTISED)


def quantise(weights: Weights) -> tuple[Weights, Weights]:
    """The tensors to store, and the float32 weights that they stand for."""
    stored, meant = dict(weights), dict(weights)
    for name, weight in weights.items():
        if weight.ndim < 2 or not _is_quantised(name):
            continue
        blocks = weight.unflatten(-1, (-1, _BLOCK)).unflatten(-3, (-1, _BLOCK))
        scales = blocks.abs().amax((-3, -1), keepdim=True) / _LARGEST
        # Random blocks have nearly equal scales, which would hide a read of the wrong one.
        scales *= torch.empty_like(scales).uniform_(1, 4)
        values = (blocks / scales).to(_FP8)
        stored[name] = values.reshape(weight.shape)
        stored[f"{name}_scale_inv"] = scales.squeeze((-3, -1))
        meant[name] = (values.float() * scales).reshape(weight.shape)
    return stored, meant


def _rounded(activations: torch.Tensor) -> torch.Tensor:
    groups = activations.float().unflatten(-1, (-1, _BLOCK))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / _LARGEST
    return ((groups / scales).to(_FP8).float() * scales).flatten(-2).to(activations.dtype)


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
            elif quantised and _is_quantised(name):
                module.register_forward_pre_hook(lambda _, inputs: _rounded(*inputs))
            # Keys are rounded before their rotation here, and after it there: as much either way.
            if kv_cache and "visual" not in name and name.endswith((".k_proj", ".v_proj")):
                module.register_forward_hook(lambda _, __, out: out.to(_FP8).to(out.dtype))
