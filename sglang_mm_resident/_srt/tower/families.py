"""How the three vision towers differ. Every part is one of SGLang's own modules."""

from dataclasses import dataclass, field
from typing import Any

from sglang.srt.models.qwen2_5_vl import Qwen2_5_VisionTransformer
from sglang.srt.models.qwen2_vl import Qwen2VisionTransformer
from sglang.srt.models.qwen3_vl import Qwen3VLMoeVisionModel

from sglang_mm_resident._state.frame_layout import Geometry

TOWERS = (Qwen2VisionTransformer, Qwen2_5_VisionTransformer, Qwen3VLMoeVisionModel)


@dataclass(frozen=True)
class Family:
    geometry: Geometry
    windowed: frozenset[int] = frozenset()  # the blocks that attend within windows
    deepstack: dict[int, Any] = field(default_factory=dict)  # the merger that reads a block


def family_of(tower: Any) -> Family:
    merge = tower.spatial_merge_size
    if isinstance(tower, Qwen2_5_VisionTransformer):
        window = tower.window_size // merge // tower.patch_size
        full = map(int, tower.fullatt_block_indexes)
        return Family(Geometry(merge, window), frozenset(range(len(tower.blocks))).difference(full))
    if isinstance(tower, Qwen3VLMoeVisionModel):
        taps = sorted(tower.deepstack_visual_indexes)
        return Family(
            Geometry(merge, learned_side=tower.num_grid_per_side),
            deepstack=dict(zip(taps, tower.deepstack_merger_list, strict=True)),
        )
    return Family(Geometry(merge))
