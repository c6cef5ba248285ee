"""On 0.5.23, Qwen2.5-VL's tower lets a clip's frames attend to each other."""

from collections.abc import Callable
from typing import Any

import torch

from sglang_mm_resident._srt import compat
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._vision.tower.layout import frames_of


def seams() -> list[Seam]:
    target = "sglang.srt.models.qwen2_5_vl.Qwen2_5_VisionTransformer.forward"
    return [] if compat.IS_1 else [Seam(target, _a_grid_a_frame, uses=("x", "grid_thw"))]


def _a_grid_a_frame(original: Callable[..., Any], tower: Any, x: Any, grid_thw: Any) -> Any:
    grids = torch.as_tensor(grid_thw)
    return original(tower, x, grids.new_tensor([(1, *f) for f in frames_of(grids.tolist())]))
