"""What the SiLU-multiply + FP8 op computes, how its outputs are laid out, and what it accepts."""

import math
from dataclasses import dataclass

import torch

from sglang_mm_resident.kernels._checks import FLOATS, INTEGERS, apart, require, require_one_of

# ROCm GEMMs are tuned for e4m3fnuz values up to 224, as SGLang and vLLM emit, not its true 240.
LARGEST_CODE = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 224.0}
# Keeps the scale of an all-zero group positive.
SMALLEST_PEAK = 1e-10
GROUP_SIZES = (16, 32, 64, 128, 256)
SCALE_FORMATS = ("fp32", "ue8m0", "ue8m0_packed")
# The token axis of the scales is padded to a multiple of this; TMA wants 16-byte columns.
_TOKEN_ALIGNMENT = {"deepgemm": 4, "column_major": 1}

Quantised = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Quantisation:
    """The keyword arguments of `silu_mul_fp8_quant` that decide its values."""

    group_size: int = 128
    scale_format: str = "fp32"
    fp8_dtype: torch.dtype = torch.float8_e4m3fn
    alpha: float | None = None
    limit: float | None = None
    limit_after_silu: bool = False

    def __post_init__(self) -> None:
        require_one_of("group_size", self.group_size, GROUP_SIZES)
        require_one_of("scale_format", self.scale_format, SCALE_FORMATS)
        require_one_of("fp8_dtype", self.fp8_dtype, tuple(LARGEST_CODE))
        for name, value in (("alpha", self.alpha), ("limit", self.limit)):
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a positive finite number or None, not {value!r}")
        if self.limit_after_silu and (self.limit is None or self.alpha is not None):
            raise ValueError("limit_after_silu needs a limit, and no alpha")

    @property
    def packed(self) -> bool:
        return self.scale_format == "ue8m0_packed"

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.int32 if self.packed else torch.float32

    def scale_columns(self, hidden: int) -> int:
        groups = hidden // self.group_size
        return -(-groups // 4) if self.packed else groups


def check_inputs(
    x: torch.Tensor, counts: torch.Tensor, spec: Quantisation, scale_layout: str
) -> None:
    require_one_of("scale_layout", scale_layout, tuple(_TOKEN_ALIGNMENT))
    require("x", x, ("experts", "tokens", "2 * hidden"), FLOATS, strided=2)
    if x.shape[2] % (2 * spec.group_size):
        raise ValueError(
            f"the last dimension of x ({x.shape[2]}) must be a multiple of "
            f"2 * group_size ({2 * spec.group_size})"
        )
    if x.shape[0] * x.shape[1] >= 2**30:
        raise ValueError(f"x must have fewer than 2**30 rows, not {x.shape[0] * x.shape[1]}")
    require("tokens_per_expert", counts, (len(x),), INTEGERS, x.device, strided=1)


def check_outputs(
    out: Quantised, x: torch.Tensor, counts: torch.Tensor, spec: Quantisation
) -> None:
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise ValueError("out must be a pair of tensors, (codes, scales)")
    (codes, scales), rows, hidden = out, x.shape[:2], x.shape[2] // 2
    require("out's codes", codes, (*rows, hidden), [spec.fp8_dtype], x.device, strided=2)
    shape = (*rows, spec.scale_columns(hidden))
    require("out's scales", scales, shape, [spec.scale_dtype], x.device, strided=3)
    written = {"out's codes": codes, "out's scales": scales}
    apart({"x": x, "tokens_per_expert": counts} | written, written)(x, counts, *out)


def empty_outputs(x: torch.Tensor, spec: Quantisation, scale_layout: str = "deepgemm") -> Quantised:
    experts, tokens, hidden = x.shape[0], x.shape[1], x.shape[2] // 2
    padded = tokens + -tokens % _TOKEN_ALIGNMENT[scale_layout]
    codes = x.new_empty((experts, tokens, hidden), dtype=spec.fp8_dtype)
    # The padding is allocated too, since TMA reads whole columns.
    scales = x.new_empty((experts, spec.scale_columns(hidden), padded), dtype=spec.scale_dtype)
    return codes, scales.mT[:, :tokens]
