"""The front process's start-up check: our pixels against those of the server's own processor."""

import logging
from typing import Any

import numpy as np
import torch

from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._vision import options
from sglang_mm_resident._vision.recipe import Recipe, resize
from sglang_mm_resident.kernels._patchify import patchify_twin

logger = logging.getLogger(__name__)

# Neither side is a multiple of a patch, so the resize is checked too.
_SIZE = (75, 131)


def recipes(processor: Any, settings: dict[str, Any], config: Any) -> dict[str, Recipe]:
    """One for each modality whose pixels we reproduce exactly."""
    found = {}
    for modality, given in settings.items():
        try:
            found[modality] = _checked(modality, getattr(processor, f"{modality}_processor"), given)
        except Exception as error:
            logger.warning("mm_resident: every %s is left to stock code: %r", modality, error)
    return found


def _checked(modality: str, processor: Any, settings: dict[str, Any] | None) -> Recipe:
    if others := options.unknown(settings or {}):
        raise selfcheck.Mismatch(f"--mm-process-config sets {', '.join(sorted(others))}")
    if getattr(processor, "cap_pixels_per_frame", None) or not processor.do_resize:
        raise selfcheck.Mismatch("its processor has its own rule for sizes")
    recipe, own = Recipe.of(modality, processor, settings), Recipe.of(modality, processor, None)
    spec = recipe.spec
    count = 1 if modality == "image" else spec.temporal
    frames = np.random.default_rng(0).integers(0, 256, (count, *_SIZE, 3), np.uint8)
    layout = {"input_data_format": "channels_last", "return_tensors": "pt"}
    if modality == "image":
        size = own.image_size(_SIZE, own.defaults)
        right = processor(frames[0], **layout)["pixel_values"]
    else:
        size = own.frame_size(_SIZE, count, own.defaults)
        right = processor([frames], do_sample_frames=False, **layout)["pixel_values_videos"]
    ours = torch.empty(size[0] * size[1] // spec.patch**2, spec.width)
    patchify_twin(torch.from_numpy(resize(frames, size)), ours, spec)
    selfcheck.require_close("pixel_values", ours, right)
    return recipe
