"""The start-up check of the SiLU-multiply + FP8 kernel against its torch twin."""

from dataclasses import dataclass, replace

import torch

from sglang_mm_resident import _switches
from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident.kernels._silu_fp8 import launch as silu_launch
from sglang_mm_resident.kernels._silu_fp8 import twin as silu_twin
from sglang_mm_resident.kernels._silu_fp8.spec import Quantised, Spec, empty_outputs

# About half of these are live: enough for each worker to go round its prefetch buffers.
_ROWS = 512
_UNWRITTEN = 0x55
# A value on a rounding boundary may move by one code, and clamping puts up to 0.3% of them there.
# A fault in the rounding moves about half.
_MOST_MOVED = 0.01


@dataclass(frozen=True)
class Variant:
    """What selects a compiled kernel at SGLang's call site; the token count does not."""

    device: torch.device
    dtype: torch.dtype
    experts: int
    hidden: int
    spec: Spec


def check(variant: Variant) -> None:
    with selfcheck.checking("SiLU + FP8", _switches.MOE, variant):
        if fault := _fault(variant):
            raise selfcheck.Mismatch(fault)


def _fault(variant: Variant) -> str | None:
    spec = variant.spec
    x, counts = _inputs(variant)
    ours, twins = _marked_outputs(x, spec), _marked_outputs(x, spec)
    # The smallest grid, so that few rows make long loops. It runs the same compiled kernel.
    chip = replace(silu_launch.chip_of(x.device), multiprocessors=1)
    silu_launch.launch(x, counts, *ours, spec, chip=chip)
    silu_twin.twin(x, counts, *twins, spec)

    live = torch.arange(x.shape[1], device=x.device) < counts[:, None]
    if any((_bytes(output)[~live] != _UNWRITTEN).any() for output in ours):
        return "it wrote to a dead row"
    groups = variant.hidden // spec.group_size
    if spec.packed and _bytes(ours[1])[live][:, groups:].any():
        return "the padding of its packed scales is not zero"

    # What the GEMM reads. A peak on a boundary may double a UE8M0 scale and halve its codes.
    actual, _ = _dequantise(ours, live, groups)
    expected, scales = _dequantise(twins, live, groups)
    error = (actual - expected).abs()
    # e4m3 has three mantissa bits, and its subnormals are 2**-9 apart.
    if not (error <= torch.maximum(expected.abs() / 8, scales * 2**-9) * 1.001).all():
        return "a value is more than one code away"
    moved = (error > expected.abs() * 1e-5).float().mean().item()
    return f"{moved:.2%} of the values differ" if moved > _MOST_MOVED else None


def _inputs(variant: Variant) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = max(_ROWS // variant.experts, 4)
    shape = (variant.experts, tokens, 2 * variant.hidden)
    x = torch.empty(shape, dtype=variant.dtype, device=variant.device)
    # Wide enough to reach the usual limits of 7 and 10.
    x.normal_(std=4.0, generator=selfcheck.generator(variant.device))
    pattern = (tokens, 0, 1, tokens - 1)
    counts = [pattern[expert % len(pattern)] for expert in range(variant.experts)]
    return x, torch.tensor(counts, dtype=torch.int32, device=variant.device)


def _marked_outputs(x: torch.Tensor, spec: Spec) -> Quantised:
    outputs = empty_outputs(x, spec)
    for output in outputs:
        output.new_empty(0, dtype=torch.uint8).set_(output.untyped_storage()).fill_(_UNWRITTEN)
    return outputs


def _bytes(output: torch.Tensor) -> torch.Tensor:
    return output.flatten().view(torch.uint8).view(*output.shape[:2], -1)


def _dequantise(
    outputs: Quantised, live: torch.Tensor, groups: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The live rows' values (rows, groups, group size) and their scales (rows, groups, 1)."""
    codes, scales = outputs
    if scales.dtype == torch.int32:
        scales = (_bytes(scales)[..., :groups].int() << 23).view(torch.float32)
    scales = scales[live][..., None]
    return codes.float()[live].unflatten(1, (groups, -1)) * scales, scales
