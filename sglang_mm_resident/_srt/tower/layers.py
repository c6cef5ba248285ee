"""What we may assume of one of SGLang's linear layers."""

from typing import Any

from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod


def is_plain(layer: Any) -> bool:
    """Not quantised, repacked or wrapped for LoRA, so its weight and bias say all that it does."""
    return (
        isinstance(layer, LinearBase)
        and type(layer.quant_method) is UnquantizedLinearMethod
        and not getattr(layer, "use_intel_amx_backend", False)
    )


def is_whole(layer: Any) -> bool:
    """Of a plain layer: this rank holds all of it."""
    return layer.weight.numel() >= layer.input_size * layer.output_size
