# mypy: allow-untyped-defs, allow-incomplete-defs
"""The patchify kernel: a program writes one block of MERGE x MERGE patches, which is one token."""

import triton
import triton.language as tl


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
