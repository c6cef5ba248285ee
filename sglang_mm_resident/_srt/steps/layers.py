"""Which attention layers our attention kernels can serve."""

from typing import Any

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

from sglang_mm_resident.kernels._step_attention import op


def of(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, RadixAttention)]


def shape(layer: Any) -> tuple[int, int, int]:
    """One rank's query heads and KV heads, and their size."""
    return layer.tp_q_head_num, layer.tp_k_head_num, layer.head_dim


def why_not_plain(layers: list[Any]) -> str | None:
    shapes = {(*shape(layer), layer.v_head_dim) for layer in layers}
    if len(shapes) != 1:
        return "the model's attention layers are not of one shape"
    heads, kv_heads, size, value_size = shapes.pop()
    if size != value_size or size not in op.HEAD_SIZES or heads > op.LARGEST_GROUP * kv_heads:
        return f"the kernel has no case for {heads} heads of {size} over {kv_heads}"
    for layer in layers:
        special = layer.sliding_window_size > 0 or layer.logit_cap or layer.use_irope
        if special or layer.is_cross_attention or layer.attn_type != AttentionType.DECODER:
            return "a layer has a window, a cap on its scores, or cross attention"
    return None
