"""The front process's start-up check: our pixels against those of the server's own processor."""

import logging
from typing import Any

import numpy as np
import torch
from PIL import Image

from sglang_mm_resident._families import FAMILIES
from sglang_mm_resident._families.family import Family, Fit
from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._vision import options
from sglang_mm_resident._vision.recipe import Recipe
from sglang_mm_resident.kernels._patchify import patchify_twin

logger = logging.getLogger(__name__)

# Neither side is a multiple of a patch, so the resize is checked too.
_SIZE = (75, 131)
# Processors normalise in different orders. One level of a pixel is a thousand times this.
_ROUNDING = 5e-6


def recipes(processor: Any, settings: dict[str, Any], config: Any) -> dict[str, Recipe]:
    """One for each modality that the family takes and whose pixels we reproduce exactly."""
    family, found = FAMILIES[config.model_type], {}
    for modality, given in settings.items():
        if modality == "video" and not family.clips:
            continue
        try:
            found[modality] = _checked(modality, family, processor, given)
        except Exception as error:
            logger.warning("mm_resident: every %s is left to stock code: %r", modality, error)
    return found


def why_not_options(settings: Any) -> str | None:
    others = ", ".join(sorted(options.unknown(settings or {})))
    return f"--mm-process-config sets {others}" if others else None


def _checked(modality: str, family: Family, processor: Any, settings: Any) -> Recipe:
    if reason := why_not_options(settings):
        raise selfcheck.Mismatch(reason)
    part = getattr(processor, f"{modality}_processor")
    if getattr(part, "cap_pixels_per_frame", None) or not part.do_resize:
        raise selfcheck.Mismatch("its processor has its own rule for sizes")
    recipe = Recipe.of(modality, family, processor, settings)
    spec, edges = recipe.spec, recipe.sizing.edges(part)
    frames = np.random.default_rng(0).integers(0, 256, (spec.temporal, *_SIZE, 3), np.uint8)
    if recipe.clips:
        frames_last = {"input_data_format": "channels_last", "do_sample_frames": False}
        right = part([frames], **frames_last, return_tensors="pt")["pixel_values_videos"]
        if recipe.clips.caption:
            _check_caption(recipe, frames)
    else:
        frames = frames[:1]
        right = part(Image.fromarray(frames[0]), return_tensors="pt")["pixel_values"]
    size = recipe.sizing.rule(Fit(_SIZE, recipe.side, *edges, spec.temporal, spec.temporal))
    ours = torch.empty(size[0] * size[1] // spec.patch**2, spec.width)
    patchify_twin(torch.from_numpy(recipe.resize(frames, size)), ours, spec)
    selfcheck.require_close("pixel_values", ours, right.flatten(1), _ROUNDING)
    return recipe


def _check_caption(recipe: Recipe, frames: np.ndarray) -> None:
    """A checkpoint may bring a processor of its own that spells a step otherwise."""
    assert recipe.clips and recipe.clips.caption
    processor, indices = recipe.processor, [7 + index for index in range(len(frames))]
    right = processor(
        text=[processor.video_token],
        videos=[[Image.fromarray(frame) for frame in frames]],
        video_metadata=[{"fps": 2, "total_num_frames": 20, "frames_indices": indices}],
        do_sample_frames=False,
    )["input_ids"][0]
    text = recipe.clips.caption(processor, [index / 2 for index in indices])
    ours = processor.tokenizer.encode(text)
    if [*dict.fromkeys(map(int, right))] != [*dict.fromkeys(ours)]:
        raise selfcheck.Mismatch(f"its processor does not spell a step as {text}")
