"""The SiLU-multiply + FP8 kernel's twin in plain torch."""

import torch

from sglang_mm_resident.kernels._silu_fp8.spec import LARGEST_CODE, SMALLEST_PEAK, Quantisation


@torch.no_grad()
def twin(
    x: torch.Tensor,
    counts: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    spec: Quantisation,
) -> None:
    """Computes every row and keeps the live ones, so that it too never reads a count."""
    values = activate(x, spec).unflatten(2, (-1, spec.group_size))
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


def activate(x: torch.Tensor, spec: Quantisation) -> torch.Tensor:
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
