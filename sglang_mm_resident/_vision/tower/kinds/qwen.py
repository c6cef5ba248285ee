"""Qwen2-VL's tower. Qwen2.5-VL adds windows, and Qwen3-VL learned positions and deepstack."""

from functools import partial
from typing import Any

import torch

from sglang_mm_resident._vision.tower.layout import Tiling
from sglang_mm_resident._vision.tower.parts import Kind, Parts, blocks_of
from sglang_mm_resident._vision.tower.residual import Residual


def _qwen2(tower: Any) -> Parts:
    return _parts(tower, Tiling(tower.spatial_merge_size), ("fc1", "act", "fc2"))


def _qwen25(tower: Any) -> Parts:
    merge = tower.spatial_merge_size
    tiling = Tiling(merge, window=tower.window_size // merge // tower.patch_size)
    windowed = frozenset(range(len(tower.blocks))).difference(map(int, tower.fullatt_block_indexes))
    return _parts(tower, tiling, ("gate_up_proj", "act", "down_proj"), windowed=windowed)


def _qwen3(tower: Any) -> Parts:
    tiling = Tiling(tower.spatial_merge_size, learned_side=tower.num_grid_per_side, aligned=True)
    taps = zip(sorted(tower.deepstack_visual_indexes), tower.deepstack_merger_list, strict=True)
    deepstack = {index: partial(_merge, merger) for index, merger in taps}
    names = "linear_fc1", "act", "linear_fc2"
    return _parts(tower, tiling, names, learned=tower.pos_embed, deepstack=deepstack)


def _parts(tower: Any, tiling: Tiling, mlp_layers: tuple[str, str, str], **more: Any) -> Parts:
    mergers = tower.merger, *getattr(tower, "deepstack_merger_list", ())
    return Parts(
        modules=[tower],
        tiling=tiling,
        convolution=tower.patch_embed.proj,
        embed=tower.patch_embed,
        blocks=blocks_of(tower),
        mlp_layers=mlp_layers,
        merge=partial(_merge, tower.merger),
        other_norms=[_norm(merger) for merger in mergers],
        **more,
    )


def _norm(merger: Any) -> Any:
    return merger.ln_q if hasattr(merger, "ln_q") else merger.norm


def _merge(merger: Any, x: Residual) -> torch.Tensor:
    cells = x.normed(_norm(merger)).view(-1, merger.hidden_size)
    if getattr(merger, "disable_merger_proj", False):
        return cells
    listed = getattr(merger, "mlp", None)
    first, activation, last = listed or (merger.linear_fc1, merger.act_fn, merger.linear_fc2)
    return last(activation(first(cells)[0]))[0]


_kind = partial(Kind, with_subclasses=True, on_oldest=True)
KINDS = (
    _kind("qwen2_vl", "Qwen2VisionTransformer", _qwen2),
    _kind("qwen2_5_vl", "Qwen2_5_VisionTransformer", _qwen25),
    _kind("qwen3_vl", "Qwen3VLMoeVisionModel", _qwen3),
)
