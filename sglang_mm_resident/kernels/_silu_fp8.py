"""Batched SiLU-multiply with FP8 group quantisation: the public op and its torch twin."""

import torch

from sglang_mm_resident.kernels import _backend, _silu_fp8_launch
from sglang_mm_resident.kernels._silu_fp8_spec import (
    LARGEST_CODE,
    SMALLEST_PEAK,
    Quantised,
    Spec,
    check_inputs,
    check_outputs,
    empty_outputs,
)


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
    """
    spec = Spec(group_size, scale_format, fp8_dtype, alpha, limit, limit_after_silu)
    check_inputs(x, tokens_per_expert, spec, scale_layout)
    if out is None:
        out = empty_outputs(x, spec, scale_layout)
    else:
        check_outputs(out, x, spec)
    codes, scales = out
    if x.numel():
        run = _silu_fp8_launch.launch if _backend.uses_triton(x) else twin
        run(x, tokens_per_expert, codes, scales, spec)
    return codes, scales


@torch.no_grad()
def twin(
    x: torch.Tensor, counts: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, spec: Spec
) -> None:
    """Computes every row and keeps the live ones, so that it too never reads a count."""
    values = _activate(x, spec).unflatten(2, (-1, spec.group_size))
    largest = LARGEST_CODE[spec.fp8_dtype]
    peak = values.abs().nan_to_num(0.0, torch.inf).amax(3).clamp_min(SMALLEST_PEAK)
    if spec.scale_format == "fp32":
        scale = peak * (1 / largest)
    else:
        largest_bits = peak.new_full((), largest).view(torch.int32)
        exponent = ((peak.view(torch.int32) - largest_bits + 0x7FFFFF) >> 23) + 127
        scale = (exponent << 23).view(torch.float32)
    scaled = (values * scale.reciprocal()[..., None]).flatten(2).clamp(-largest, largest)
    if spec.packed:
        padded = torch.nn.functional.pad(exponent, (0, -exponent.shape[2] % 4))
        scale = padded.to(torch.uint8).flatten().view(torch.int32).view(scales.shape)

    live = (torch.arange(x.shape[1], device=x.device) < counts[:, None])[..., None]
    code_bytes = codes.view(torch.uint8)
    code_bytes.copy_(torch.where(live, scaled.to(spec.fp8_dtype).view(torch.uint8), code_bytes))
    scales.copy_(torch.where(live, scale, scales))


def _activate(x: torch.Tensor, spec: Spec) -> torch.Tensor:
    gate, up = x.float().chunk(2, dim=2)
    if spec.limit is not None:
        up = up.clamp(-spec.limit, spec.limit)
        if not spec.limit_after_silu:
            gate = gate.clamp_max(spec.limit)
    if spec.alpha is not None:
        return gate * torch.sigmoid(spec.alpha * gate) * (up + 1)
    gate = torch.nn.functional.silu(gate)
    if spec.limit is not None and spec.limit_after_silu:
        gate = gate.clamp_max(spec.limit)
    return gate * up
