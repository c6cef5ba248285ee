"""The patchify kernel's twin in plain torch."""

import torch

from sglang_mm_resident.kernels._patchify.spec import Spec


def patchify(frames: torch.Tensor, out: torch.Tensor, spec: Spec) -> None:
    mean, std = torch.tensor((spec.mean, spec.std)).to(frames.device, non_blocking=True)
    values = frames.float().sub_(mean).div_(std).expand(spec.temporal, -1, -1, -1)
    side = (-1, spec.merge, spec.patch)
    # (frame, block row, patch row, y, block column, patch column, x, channel)
    values = values.unflatten(2, side).unflatten(1, side)
    patches = values.permute(1, 4, 2, 5, 7, 0, 3, 6)
    out.view(patches.shape).copy_(patches)
