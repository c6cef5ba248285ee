"""What our tower needs to know of SGLang's layers."""

from functools import partial
from typing import Any

import torch
from sglang.srt.distributed.parallel_state import graph_capture
from sglang.srt.layers.activation import QuickGELU, SiluAndMul
from sglang.srt.layers.attention.vision import VisionAttentionMetadata
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from transformers.activations import GELUTanh

from sglang_mm_resident._switches import ATTENTION
from sglang_mm_resident._vision.tower.parts import Attend, Layers
from sglang_mm_resident.kernels import _frame_attention
from sglang_mm_resident.kernels._window_attention import attend_within


def _is_plain(layer: Any) -> bool:
    """Not quantised, repacked or wrapped for LoRA."""
    return (
        isinstance(layer, LinearBase)
        and type(layer.quant_method) is UnquantizedLinearMethod
        and not getattr(layer, "use_intel_amx_backend", False)
    )


def _activation_name(module: Any) -> str | None:
    if isinstance(module, torch.nn.GELU) and module.approximate == "tanh":
        return "gelu_tanh"
    return {SiluAndMul: "swiglu", QuickGELU: "quick_gelu", GELUTanh: "gelu_tanh"}.get(type(module))


def takes_our_attention(attention: Any) -> bool:
    """FlashAttention stays wherever it runs."""
    by_default = ATTENTION.on and torch.cuda.is_available() and not torch.version.hip
    plain = attention.qkv_backend_name in ("triton_attn", "sdpa")
    return plain and (by_default or ATTENTION.asked_for)


def _attention(attention: Any) -> Attend:
    if takes_our_attention(attention):
        return lambda qkv, bounds, _: _frame_attention.frame_attention(qkv, bounds)
    if attention.qkv_backend_name == "sdpa":  # SGLang's may mask every pair of a batch's patches
        return lambda qkv, bounds, _: attend_within(qkv, bounds)
    return partial(_attend, attention)


def _attend(attention: Any, qkv: torch.Tensor, bounds: torch.Tensor, longest: int) -> torch.Tensor:
    q, k, v = (x if attention.pass_strided_qkv else x.contiguous() for x in qkv.unbind(1))
    # Only Triton's backend reads the lengths, which would cost the others a launch.
    lengths = bounds.diff() if attention.qkv_backend_name == "triton_attn" else None
    frames = VisionAttentionMetadata(bounds, lengths, longest)
    return attention.qkv_backend.forward(
        q=q, k=k, v=v, bsz=1, seq_len=len(q), cu_seqlens=bounds, forward_metadata=frames
    )


LAYERS = Layers(_is_plain, _activation_name, _attention, graph_capture)
