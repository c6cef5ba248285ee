"""Qwen3-VL and its successors: one pixel budget for a whole clip, and each step's time as text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sglang_mm_resident._families.family import Fit, Size, Sizing
from sglang_mm_resident._families.qwen2_vl import CLIPS, QWEN2_VL


def _fit_clip(fit: Fit) -> Size:
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

    return smart_resize(fit.frames, *fit.size, fit.temporal, fit.side, fit.least, fit.most)


def _caption(processor: Any, times: Sequence[float]) -> str:
    step = processor.vision_start_token + processor.video_token + processor.vision_end_token
    return f"<{(times[0] + times[-1]) / 2:.1f} seconds>{step}"


QWEN3_VL = replace(
    QWEN2_VL,
    clips=replace(CLIPS, sizing=Sizing(_fit_clip, sums_frames=True), caption=_caption),
)
