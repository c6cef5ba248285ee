"""Decides, for both MoE runners, whether a call goes to our kernel, and counts the calls."""

import logging
from typing import TypeVar

import torch

from sglang_mm_resident._srt import selfcheck, status
from sglang_mm_resident._srt.moe.check import MaskedShape, RoutedShape
from sglang_mm_resident._switches import MOE

logger = logging.getLogger(__name__)

Shape = TypeVar("Shape", MaskedShape, RoutedShape)

_KERNEL_CALLS = status.Counter("moe.kernel_calls", "Calls of our SiLU + FP8 kernel")
_STOCK_CALLS = status.Counter("moe.stock_calls", "Calls of SGLang's SiLU + FP8 kernel")
_LATE_CHECKS = status.Counter("moe.late_checks", "Kernel variants checked after start-up")
REASONS = status.Reasons(
    "moe",
    "an MoE activation",
    unknown_arguments="the call has arguments that we do not know",
    no_triton="the device has no Triton",
    swizzle="the experts' input is swizzled",
    group_size="the experts' width or FP8 group size is not supported",
    not_blocks="the experts are not quantised in blocks of e4m3fn",
    activation="the experts' activation is not supported",
    lora="LoRA works between the experts' products",
    deterministic="--enable-deterministic-inference is set",
    not_asked_for=f"on the deep_gemm runner, the kernel needs {MOE.variable}=1",
    unchecked="the variant first appeared during graph capture",
)


class Checked:
    """The variants that passed their check."""

    def __init__(self, on: bool = False) -> None:
        self.on = on  # whether some layer uses one
        self.shapes: set[MaskedShape | RoutedShape] = set()

    def add(self, shape: MaskedShape | RoutedShape) -> None:
        if shape not in self.shapes:
            with selfcheck.checking("SiLU + FP8", MOE, shape):
                shape.check()
            self.shapes.add(shape)

    def admit(self, plan: Shape | str) -> Shape | None:
        """Counts one call. None leaves it to stock."""
        if not isinstance(plan, str) and plan not in self.shapes:
            # The check reads its result on the host, which a capture forbids.
            if plan.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                plan = "unchecked"
            else:
                logger.warning("Checking an unforeseen variant of the SiLU + FP8 kernel: %s", plan)
                _LATE_CHECKS.add()
                self.add(plan)
        if isinstance(plan, str):
            _STOCK_CALLS.add()
            REASONS.add(plan)
            return None
        _KERNEL_CALLS.add()
        return plan
