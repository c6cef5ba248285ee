"""What selects a compiled SiLU + FP8 kernel, and its start-up check against the torch twin."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident.kernels._silu_fp8 import launch, routed, twin
from sglang_mm_resident.kernels._silu_fp8.spec import Quantisation, Quantised, empty_outputs

# About half of these are live: enough for each worker to go round its prefetch buffers.
_ROWS = 512
_UNWRITTEN = 0x55
# A value on a rounding boundary may move by one code, and clamping puts up to 0.3% of them there.
# A fault in the rounding moves about half.
_MOST_MOVED = 0.01


@dataclass(frozen=True)
class MaskedShape:
    device: torch.device
    dtype: torch.dtype
    experts: int
    hidden: int
    spec: Quantisation

    def check(self) -> None:
        tokens = max(_ROWS // self.experts, 4)
        x = _activations(self, self.experts, tokens)
        counts = torch.tensor([tokens, 0, 1, tokens - 1] * self.experts, device=self.device)
        counts = counts[: self.experts].int()
        ours, twins = (_marked(empty_outputs(x, self.spec)) for _ in range(2))
        # The smallest grid, so that few rows make long loops. It runs the same compiled kernel.
        chip = replace(launch.chip_of(self.device), multiprocessors=1)
        launch.launch(x, counts, *ours, self.spec, chip=chip)
        twin.twin(x, counts, *twins, self.spec)
        live = torch.arange(tokens, device=self.device) < counts[:, None]
        _compare(ours, twins, live, self.hidden // self.spec.group_size)


class RoutedShape(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    hidden: int
    group_size: int

    def check(self) -> None:
        def ints(*values: int) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.device)

        # Blocks of two rows: full, another rank's, half padding, and past the end.
        by_expert = routed.Routing(ints(0, -1, 1, 1), 2, ints(0, 1, 2, 3, 4, 5, 0, 0), ints(6), 5)
        x = _activations(self, 8)
        twins = routed.empty_outputs(x, self.group_size)
        routed.twin(x, *twins)
        for routing, live in (
            (routed.Routing(), ints(*[1] * 8)),
            (routed.Routing(ints(*[3, -1] * 4)), ints(*[1, 0] * 4)),
            (by_expert, ints(1, 1, 0, 0, 1, 0, 0, 0)),
        ):
            ours = _marked(routed.empty_outputs(x, self.group_size))
            routed.launch(x, routing, *ours)
            _compare(ours, twins, live.bool(), self.hidden // self.group_size)


def _activations(shape: MaskedShape | RoutedShape, *rows: int) -> torch.Tensor:
    x = torch.empty((*rows, 2 * shape.hidden), dtype=shape.dtype, device=shape.device)
    # Wide enough to reach the usual limits of 7 and 10.
    return x.normal_(std=4.0, generator=selfcheck.generator(shape.device))


def _marked(outputs: Quantised) -> Quantised:
    for output in outputs:
        output.new_empty(0, dtype=torch.uint8).set_(output.untyped_storage()).fill_(_UNWRITTEN)
    return outputs


def _compare(ours: Quantised, twins: Quantised, live: torch.Tensor, groups: int) -> None:
    if any((_bytes(output)[~live] != _UNWRITTEN).any() for output in ours):
        raise selfcheck.Mismatch("it wrote to a dead row")
    if ours[1].dtype == torch.int32 and _bytes(ours[1])[live][:, groups:].any():
        raise selfcheck.Mismatch("the padding of its packed scales is not zero")
    # What the product reads. A peak on a boundary may double a UE8M0 scale and halve its codes.
    actual, _ = _dequantise(ours, live, groups)
    expected, scales = _dequantise(twins, live, groups)
    error = (actual - expected).abs()
    # e4m3 has three mantissa bits, and its subnormals are 2**-9 apart.
    if not (error <= torch.maximum(expected.abs() / 8, scales * 2**-9) * 1.001).all():
        raise selfcheck.Mismatch("a value is more than one code away")
    if (moved := (error > expected.abs() * 1e-5).float().mean().item()) > _MOST_MOVED:
        raise selfcheck.Mismatch(f"{moved:.2%} of the values differ")


def _bytes(output: torch.Tensor) -> torch.Tensor:
    return output.flatten().view(torch.uint8).view(*output.shape[:-1], -1)


def _dequantise(
    outputs: Quantised, live: torch.Tensor, groups: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The live rows' values (rows, groups, group size) and their scales (rows, groups, 1)."""
    codes, scales = outputs
    if scales.dtype == torch.int32:
        scales = (_bytes(scales)[..., :groups].int() << 23).view(torch.float32)
    scales = scales[live][..., None]
    return codes.float()[live].unflatten(1, (groups, -1)) * scales, scales
