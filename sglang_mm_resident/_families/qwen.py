"""The Qwen families. All take and size frames as their loader, qwen-vl-utils, does."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sglang_mm_resident._families.family import (
    Clips,
    Family,
    Fit,
    Size,
    Sizing,
    qwen_tokens,
    spread,
)


def fit_area(fit: Fit) -> Size:
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    return smart_resize(*fit.size, fit.side, fit.least, fit.most)


def _defaults(processor: Any) -> dict[str, float]:
    video = processor.video_processor
    token = (video.patch_size * video.merge_size) ** 2
    return {
        "min_pixels": 128 * token,
        "max_pixels": 768 * token,
        "total_pixels": 128_000 * token * 0.9,
        "fps": 2,
        "min_frames": 4,
        "max_frames": video.max_frames,
    }


def _limits() -> dict[str, float]:
    total = os.environ.get("VIDEO_MAX_PIXELS")
    return {"total_pixels": float(total)} if total else {}


def _sample(processor: Any, total: int, rate: float, options: Any) -> list[int]:
    step = processor.video_processor.temporal_patch_size
    if options.nframes:
        wanted = round(options.nframes / step) * step
    else:
        wanted = max(total / rate * options.fps, math.ceil(options.min_frames / step) * step)
    return spread(int(min(wanted, options.max_frames, total)) // step * step, total)


def _fit_clip(fit: Fit) -> Size:
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

    return smart_resize(fit.frames, *fit.size, fit.temporal, fit.side, fit.least, fit.most)


def _caption(processor: Any, times: Sequence[float]) -> str:
    step = processor.vision_start_token + processor.video_token + processor.vision_end_token
    return f"<{(times[0] + times[-1]) / 2:.1f} seconds>{step}"


_CLIPS = Clips(Sizing(fit_area), _defaults, _sample, limits=_limits)
QWEN2_VL = Family(qwen_tokens, Sizing(fit_area), _CLIPS)
# It places a clip's steps at their real times.
QWEN2_5_VL = replace(
    QWEN2_VL, clips=replace(_CLIPS, pace=lambda config: config.vision_config.tokens_per_second)
)
# It and its successors have one pixel budget for a whole clip, and give each step's time as text.
QWEN3_VL = replace(
    QWEN2_VL, clips=replace(_CLIPS, sizing=Sizing(_fit_clip, sums_frames=True), caption=_caption)
)
