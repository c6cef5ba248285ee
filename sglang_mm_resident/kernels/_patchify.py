# mypy: allow-untyped-defs, allow-incomplete-defs
"""Normalises uint8 frames and cuts them into the patches that a vision tower takes.

A program writes one block of MERGE x MERGE patches.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._checks import require
from sglang_mm_resident.kernels._samples import Draw, Sample


class PatchSpec(NamedTuple):
    patch: int
    merge: int
    temporal: int
    # In units of a pixel's 0 to 255, and exact in fp32.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    raster: bool = False  # patches go row by row, and not token by token

    @property
    def width(self) -> int:
        """Of one patch."""
        return 3 * self.temporal * self.patch**2

    @property
    def block(self) -> int:
        """The side of a square of patches that are written together."""
        return 1 if self.raster else self.merge


# Every image has its own size and its own place in a buffer, and none may cause a compilation.
@triton.jit(
    do_not_specialize=["frame_stride", "blocks_across"],
    do_not_specialize_on_alignment=["frames", "out"],
)
def patchify_kernel(
    frames, out, frame_stride, blocks_across, mean_r, mean_g, mean_b, std_r, std_g, std_b,
    PATCH: tl.constexpr, MERGE: tl.constexpr, TEMPORAL: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    AREA: tl.constexpr = PATCH * PATCH
    SIDE: tl.constexpr = PATCH * MERGE
    block = tl.program_id(0)
    row_stride = blocks_across * (SIDE * 3)
    frames += (block // blocks_across * SIDE).to(tl.int64) * row_stride
    frames += block % blocks_across * (SIDE * 3)
    out += block.to(tl.int64) * (MERGE * MERGE * 3 * TEMPORAL * AREA)

    lane = tl.arange(0, LANES)
    live = lane < MERGE * MERGE * AREA
    patch, within = lane // AREA, lane % AREA
    y, x = patch // MERGE * PATCH + within // PATCH, patch % MERGE * PATCH + within % PATCH
    source = frames + y * row_stride + x * 3
    target = out + patch * (3 * TEMPORAL * AREA) + within
    means, stds = (mean_r, mean_g, mean_b), (std_r, std_g, std_b)
    for frame in tl.static_range(TEMPORAL):
        for channel in tl.static_range(3):
            pixel = tl.load(source + frame * frame_stride + channel, live).to(tl.float32)
            # Triton's plain division is approximate, and these must equal Transformers' values.
            value = tl.div_rn(pixel - means[channel], tl.full((LANES,), stds[channel], tl.float32))
            tl.store(target + (channel * TEMPORAL + frame) * AREA, value, live)


def patchify(frames: torch.Tensor, out: torch.Tensor, spec: PatchSpec) -> None:
    """Fill `out` with Transformers' `pixel_values` for one image or one step of a clip.

    `frames` is (1 or spec.temporal, height, width, 3) uint8; a single frame is repeated.
    """
    require("frames", frames, ("frames", "height", "width", 3), [torch.uint8])
    (count, height, width, _), side = frames.shape, spec.patch * spec.merge
    if count not in (1, spec.temporal):
        raise ValueError(f"there must be 1 or {spec.temporal} frames, not {count}")
    if height % side or width % side:
        raise ValueError(f"frames are {width} x {height}, not a multiple of {side}")
    require("out", out, (height * width // spec.patch**2, spec.width), device=frames.device)
    if not uses_triton(frames):
        return patchify_twin(frames, out, spec)
    side = spec.patch * spec.block
    patchify_kernel[(height * width // side**2,)](
        frames, out, frames.stride(0) if count > 1 else 0, width // side, *spec.mean, *spec.std,
        spec.patch, spec.block, spec.temporal, triton.next_power_of_2(side**2),
    )  # fmt: skip


def patchify_twin(frames: torch.Tensor, out: torch.Tensor, spec: PatchSpec) -> None:
    mean, std = torch.tensor((spec.mean, spec.std)).to(frames.device, non_blocking=True)
    values = frames.float().sub_(mean).div_(std).expand(spec.temporal, -1, -1, -1)
    side = (-1, spec.block, spec.patch)
    # (frame, block row, patch row, y, block column, patch column, x, channel)
    values = values.unflatten(2, side).unflatten(1, side)
    patches = values.permute(1, 4, 2, 5, 7, 0, 3, 6)
    out.view(patches.shape).copy_(patches)


def sample(draw: Draw, spec: PatchSpec, count: int) -> Sample:
    side = spec.patch * spec.merge
    frames = (128 + 64 * draw(count, 2 * side, 3 * side, 3).float()).clamp(0, 255).byte()
    given = frames, draw(6 * spec.merge**2, spec.width), spec
    return Sample("patchify", patchify, patchify_twin, given, 0)
