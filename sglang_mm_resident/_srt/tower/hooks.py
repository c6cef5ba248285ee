"""Sends each call of a vision tower's `forward` to the `ResidentTower` made at start-up."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.models.qwen2_5_vl import Qwen2_5_VisionTransformer

from sglang_mm_resident._srt import compat, status
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.tower import check, resident, rules
from sglang_mm_resident._srt.tower.families import TOWERS
from sglang_mm_resident._srt.tower.resident import ResidentTower
from sglang_mm_resident._switches import TOWER

_STOCK = status.Reasons(
    "tower",
    "A call of the vision tower",
    unprepared="this tower was left to stock at start-up",
)
# In 0.5.23 this tower lets a clip's frames attend to each other, unless each is a grid of its own.
_MIXES_FRAMES = () if compat.IS_1 else (Qwen2_5_VisionTransformer,)
_prepared: dict[torch.nn.Module, ResidentTower] = {}


def _forward(
    original: Callable[..., torch.Tensor], tower: Any, x: torch.Tensor, grid_thw: Any
) -> torch.Tensor:
    if ours := _prepared.get(tower):
        return ours(x, grid_thw)
    if TOWER.on:
        _STOCK.add("unprepared")
    if isinstance(tower, _MIXES_FRAMES):
        grid_thw = grid_thw.new_tensor(
            [[1, h, w] for t, h, w in grid_thw.tolist() for _ in range(t)]
        )
    return original(tower, x, grid_thw)


def seams() -> list[Seam]:
    return [
        Seam(f"{kind.__module__}.{kind.__name__}.forward", _forward, uses=("x", "grid_thw"))
        for kind in (TOWERS if TOWER.on else _MIXES_FRAMES)
    ]


def prepare(runner: Any) -> None:
    if not runner.pp_group.is_first_rank:
        return  # a later pipeline stage encodes nothing
    for counter in (resident.CALLS, resident.REPLAYS, resident.EAGER):
        counter.add(0)
    tower = next((m for m in runner.model.modules() if isinstance(m, TOWERS)), None)
    if runner.is_draft_worker:
        # Only a standalone draft runs a tower of its own. It gets no graphs, to spare memory.
        if tower is None or not runner.spec_algorithm.is_standalone():
            return
        if not (rules.why_not_on_this_server() or rules.why_not(tower)):
            _prepared[tower] = start(tower, graphs=False)
    elif tower is None:
        status.decide("tower", "the model has no Qwen-VL vision tower", log=False)
    elif status.decide("tower", rules.why_not_on_this_server() or rules.why_not(tower)):
        _prepared[tower] = start(tower)


@torch.no_grad()
def start(tower: Any, graphs: bool = True) -> ResidentTower:
    """Checks and compiles the kernels, and captures the graphs."""
    ours = ResidentTower(tower)
    check.check_kernels(ours.encoder)
    if tower.device.type == "cuda":
        check.warm(ours.encoder)
    if graphs and status.decide("tower.graphs", rules.why_no_graphs(tower), log=False):
        ours.graphs = check.checked_graphs(ours.encoder)
    return ours
