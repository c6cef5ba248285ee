"""Launches the patchify kernel."""

import torch
from triton import next_power_of_2

from sglang_mm_resident.kernels._patchify.kernel import patchify_kernel
from sglang_mm_resident.kernels._patchify.spec import Spec


def patchify(frames: torch.Tensor, out: torch.Tensor, spec: Spec) -> None:
    count, height, width, _ = frames.shape
    side = spec.patch * spec.merge
    patchify_kernel[(height * width // side**2,)](
        frames, out, frames.stride(0) if count > 1 else 0, width // side, *spec.mean, *spec.std,
        spec.patch, spec.merge, spec.temporal, next_power_of_2(side**2),
    )  # fmt: skip
