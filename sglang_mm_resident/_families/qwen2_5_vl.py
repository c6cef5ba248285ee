"""Qwen2.5-VL: Qwen2-VL, with a clip's steps placed at their real times."""

from dataclasses import replace

from sglang_mm_resident._families.qwen2_vl import CLIPS, QWEN2_VL

QWEN2_5_VL = replace(
    QWEN2_VL,
    clips=replace(CLIPS, pace=lambda config: config.vision_config.tokens_per_second),
)
