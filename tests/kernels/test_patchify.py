"""The patchify kernel and its twin give exactly the `pixel_values` of Transformers' processors."""

import pytest
import torch
import transformers

from sglang_mm_resident.kernels._patchify import PatchSpec, patchify, patchify_twin

MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def spec_of(patch):
    return PatchSpec(patch, 2, 2, *(tuple((torch.tensor(v) * 255.0).tolist()) for v in (MEAN, STD)))


@pytest.mark.parametrize("backend", [patchify, patchify_twin], ids=["kernel", "twin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("patch", "count", "shape"), [(14, 1, (2, 3)), (16, 2, (3, 1))])
def test_equals_transformers(device, backend, dtype, patch, count, shape):
    size = (count, *(2 * patch * n for n in shape), 3)
    frames = torch.randint(256, size, dtype=torch.uint8, generator=torch.manual_seed(0))
    settings = {"patch_size": patch, "image_mean": MEAN, "image_std": STD, "do_resize": False}
    planes = frames.permute(0, 3, 1, 2)
    if count == 1:
        right = transformers.Qwen2VLImageProcessor(**settings)(planes[0])["pixel_values"]
    else:
        processor = transformers.Qwen3VLVideoProcessor(**settings, do_sample_frames=False)
        right = processor([planes])["pixel_values_videos"]
    # An odd offset, as in a buffer of several images, and a row of margin on each side.
    shifted = torch.cat([frames.new_zeros(1), frames.flatten()]).to(device)[1:].view(size)
    out = torch.full((len(right) + 2, right.shape[1]), 9.0, dtype=dtype, device=device)
    backend(shifted, out[1:-1], spec_of(patch))
    assert torch.equal(out[1:-1].cpu(), right.to(dtype))
    assert (out[[0, -1]] == 9).all()


@pytest.mark.parametrize("backend", [patchify, patchify_twin], ids=["kernel", "twin"])
def test_raster_order_is_that_of_paddleocr(device, backend):
    frames = torch.randint(256, (1, 56, 84, 3), dtype=torch.uint8, generator=torch.manual_seed(0))
    processor = transformers.PaddleOCRVLImageProcessor(
        image_mean=MEAN, image_std=STD, do_resize=False
    )
    right = processor(frames[0].permute(2, 0, 1))["pixel_values"].flatten(1)
    out = torch.empty_like(right, device=device)
    backend(frames.to(device), out, spec_of(14)._replace(temporal=1, raster=True))
    assert torch.equal(out.cpu(), right)


@pytest.mark.parametrize(
    ("frames", "rows", "message"),
    [
        (torch.zeros(1, 28, 28, 3), 4, "uint8"),
        (torch.zeros(3, 28, 28, 3, dtype=torch.uint8), 4, "1 or 2"),
        (torch.zeros(1, 28, 30, 3, dtype=torch.uint8), 4, "multiple of 28"),
        (torch.zeros(1, 28, 28, 3, dtype=torch.uint8), 3, r"out must have shape \(4, 1176\)"),
        (torch.zeros(1, 3, 28, 28, dtype=torch.uint8).permute(0, 2, 3, 1), 4, "contiguous"),
    ],
)
def test_bad_arguments_are_named(frames, rows, message):
    with pytest.raises(ValueError, match=message):
        patchify(frames, torch.empty(rows, 1176), spec_of(14))
