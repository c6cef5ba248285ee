"""How the three vision towers differ. Every part is one of SGLang's own modules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.models.qwen2_5_vl import Qwen2_5_VisionTransformer
from sglang.srt.models.qwen2_vl import Qwen2VisionTransformer
from sglang.srt.models.qwen3_vl import Qwen3VLMoeVisionModel
from transformers.activations import GELUTanh

from sglang_mm_resident._state.frame_layout import Geometry

TOWERS = (Qwen2VisionTransformer, Qwen2_5_VisionTransformer, Qwen3VLMoeVisionModel)


def _stock_mlp(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    return mlp(x)


def _mlp_with_gelu_in_product(mlp: Any, x: torch.Tensor) -> torch.Tensor:
    first = mlp.linear_fc1
    hidden = torch._addmm_activation(first.bias, x, first.weight.T, use_gelu=True)
    return mlp.linear_fc2(hidden)[0]


@dataclass(frozen=True)
class Family:
    geometry: Geometry
    windowed: frozenset[int] = frozenset()  # the blocks that attend within windows
    deepstack: dict[int, Any] = field(default_factory=dict)  # the merger that reads a block
    mlp: Callable[[Any, torch.Tensor], torch.Tensor] = _stock_mlp


def family_of(tower: Any) -> Family:
    merge = tower.spatial_merge_size
    if isinstance(tower, Qwen2_5_VisionTransformer):
        window = tower.window_size // merge // tower.patch_size
        full = map(int, tower.fullatt_block_indexes)
        return Family(Geometry(merge, window), frozenset(range(len(tower.blocks))).difference(full))
    if isinstance(tower, Qwen3VLMoeVisionModel):
        taps = sorted(tower.deepstack_visual_indexes)
        # cuBLASLt's GELU is the tanh form. On the CPU, the same call computes the exact one.
        fused = tower.device.type == "cuda" and all(
            isinstance(block.mlp.act, GELUTanh) and is_plain(block.mlp.linear_fc1)
            for block in tower.blocks
        )
        return Family(
            Geometry(merge, learned_side=tower.num_grid_per_side),
            deepstack=dict(zip(taps, tower.deepstack_merger_list, strict=True)),
            mlp=_mlp_with_gelu_in_product if fused else _stock_mlp,
        )
    return Family(Geometry(merge))


def is_plain(layer: Any) -> bool:
    """Neither quantised nor wrapped for LoRA, so its weight and bias say all that it does."""
    return isinstance(layer, LinearBase) and type(layer.quant_method) is UnquantizedLinearMethod
