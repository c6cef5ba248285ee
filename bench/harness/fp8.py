"""Block FP8, as Qwen publishes it."""

import torch

BLOCK = 128
FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
_UNQUANTISED = (
    *("lm_head", "visual", "mlp.gate", "mlp.shared_expert_gate", "mtp.fc"),
    *("linear_attn.conv1d", "linear_attn.in_proj_a", "linear_attn.in_proj_b"),
)
CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
    "modules_to_not_convert": list(_UNQUANTISED),
}
TWIN = "dequantised"  # a folder in the checkpoint: the same model in float32, for the judge

Weights = dict[str, torch.Tensor]


def is_quantised(name: str) -> bool:
    return "_proj" in name and not any(f".{part}." in f".{name}." for part in _UNQUANTISED)


def quantise(weights: Weights) -> tuple[Weights, Weights]:
    """The tensors to store, and the float32 weights that they stand for."""
    stored, meant = dict(weights), dict(weights)
    for name, weight in weights.items():
        if weight.ndim < 2 or not is_quantised(name):
            continue
        blocks = weight.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
        scales = blocks.abs().amax((-3, -1), keepdim=True) / LARGEST
        # Random blocks have nearly equal scales, which would hide a read of the wrong one.
        scales *= torch.empty_like(scales).uniform_(1, 4)
        values = (blocks / scales).to(FP8)
        stored[name] = values.reshape(weight.shape)
        stored[f"{name}_scale_inv"] = scales.squeeze((-3, -1))
        meant[name] = (values.float() * scales).reshape(weight.shape)
    return stored, meant
