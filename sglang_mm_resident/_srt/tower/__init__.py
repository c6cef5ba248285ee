"""The vision tower."""

from collections.abc import Callable
from typing import Any

import torch

from sglang_mm_resident._srt import compat
from sglang_mm_resident._srt.seams import Seam


def _attend_within_frames(
    original: Callable[..., torch.Tensor], tower: Any, x: torch.Tensor, grid_thw: torch.Tensor
) -> torch.Tensor:
    """Qwen2.5-VL's vision tower must treat a video's frames apart; in 0.5.23 they mix."""
    frames = [[1, h, w] for t, h, w in grid_thw.tolist() for _ in range(t)]
    if len(frames) > len(grid_thw):
        grid_thw = grid_thw.new_tensor(frames)
    return original(tower, x, grid_thw)


def seams() -> list[Seam]:
    tower = "sglang.srt.models.qwen2_5_vl.Qwen2_5_VisionTransformer.forward"
    return [] if compat.IS_1 else [Seam(tower, _attend_within_frames, uses=("x", "grid_thw"))]


def prepare(runner: Any) -> None:
    """The seam needs no state."""
