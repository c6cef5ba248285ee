"""`patchify`, and its argument checks."""

import torch

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._patchify import launch, twin
from sglang_mm_resident.kernels._patchify.spec import CHANNELS, Spec


def patchify(frames: torch.Tensor, out: torch.Tensor, spec: Spec) -> None:
    """Fill `out` with Transformers' `pixel_values` for one image or one step of a clip.

    `frames` is (1 or spec.temporal, height, width, 3) uint8; a single frame is repeated.
    """
    count, height, width, channels = frames.shape
    side = spec.patch * spec.merge
    if frames.dtype != torch.uint8 or channels != CHANNELS or count not in (1, spec.temporal):
        raise ValueError(
            f"frames must be (1 or {spec.temporal}, height, width, 3) uint8, "
            f"not {tuple(frames.shape)} {frames.dtype}"
        )
    if height % side or width % side:
        raise ValueError(f"frames are {width} x {height}, not a multiple of {side}")
    shape = (height * width // spec.patch**2, spec.width)
    if out.shape != shape or out.device != frames.device:
        raise ValueError(f"out must be {shape} on {frames.device}, not {tuple(out.shape)}")
    if not (frames.is_contiguous() and out.is_contiguous()):
        raise ValueError("frames and out must be contiguous")
    (launch if uses_triton(frames) else twin).patchify(frames, out, spec)
