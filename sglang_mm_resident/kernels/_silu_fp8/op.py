"""Batched SiLU-multiply with FP8 group quantisation."""

import torch

from sglang_mm_resident.kernels import _backend
from sglang_mm_resident.kernels._silu_fp8.launch import launch, settings_for
from sglang_mm_resident.kernels._silu_fp8.spec import (
    Quantisation,
    Quantised,
    check_inputs,
    check_outputs,
    empty_outputs,
)
from sglang_mm_resident.kernels._silu_fp8.twin import twin


def silu_mul_fp8_quant(
    x: torch.Tensor,
    tokens_per_expert: torch.Tensor,
    *,
    group_size: int = 128,
    scale_format: str = "fp32",
    scale_layout: str = "deepgemm",
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    alpha: float | None = None,
    limit: float | None = None,
    limit_after_silu: bool = False,
    out: Quantised | None = None,
    expected_rows: int = 0,
) -> Quantised:
    """Quantises silu(gate) * up to FP8, with one scale per group. Returns (codes, scales).

    `x` is (E, T, 2H), gate then up. Only the first `tokens_per_expert[e]` rows of expert e are
    computed; the other rows of the outputs are left as they were. The counts stay on the device,
    where they are clamped to [0, T].

    Codes are (E, T, H). Scales are (E, T, H / group_size) float32 for "fp32", the same rounded up
    to powers of two for "ue8m0", or those exponents four to an int32 for "ue8m0_packed". They
    are column-major, with T padded to a multiple of 4 for "deepgemm" and unpadded for
    "column_major". Scales passed in `out` may have any layout.

    `limit` clamps up to [-limit, limit] and caps the gate, or with `limit_after_silu` caps
    silu(gate). `alpha` selects GPT-OSS's gate * sigmoid(alpha * gate) * (up + 1).

    `expected_rows` is a guess at the sum of the counts, or 0. It changes the speed, not the result.
    """
    spec = Quantisation(group_size, scale_format, fp8_dtype, alpha, limit, limit_after_silu)
    check_inputs(x, tokens_per_expert, spec, scale_layout)
    if not isinstance(expected_rows, int) or expected_rows < 0:
        raise ValueError(f"expected_rows must be an integer, at least 0, not {expected_rows!r}")
    if out is None:
        out = empty_outputs(x, spec, scale_layout)
    else:
        check_outputs(out, x, tokens_per_expert, spec)
    codes, scales = out
    # Read on every backend, so that a bad tuning table is refused on every backend.
    settings = settings_for(codes.shape[2], group_size)
    if x.numel() and _backend.uses_triton(x):
        launch(x, tokens_per_expert, codes, scales, spec, settings, expected_rows=expected_rows)
    elif x.numel():
        twin(x, tokens_per_expert, codes, scales, spec)
    return codes, scales
