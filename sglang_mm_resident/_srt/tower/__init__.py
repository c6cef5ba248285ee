"""The vision towers, with fused kernels, CUDA graphs and no wait for the device."""

from collections.abc import Callable
from typing import Any

import torch

from sglang_mm_resident._srt import compat, status
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.tower import check, rules
from sglang_mm_resident._srt.tower.layers import LAYERS
from sglang_mm_resident._switches import TOWER
from sglang_mm_resident._vision.tower.forward import Forward
from sglang_mm_resident._vision.tower.kinds import KINDS
from sglang_mm_resident._vision.tower.tower import Tower, TowerCounters, Towers

_COUNTERS = TowerCounters(
    status.Counter("tower.calls", "Calls of the vision tower that ran our code").add,
    status.Counter("tower.graph_replays", "Calls that replayed a CUDA graph").add,
    status.Counter("tower.eager_runs", "Calls that were launched kernel by kernel").add,
    status.Level("tower.table_bytes", "Device memory that holds tables of recent grids").set,
)
_STOCK = status.Reasons(
    "tower", "A call of the vision tower", unprepared="this tower was left to stock at start-up"
)
_KINDS = {
    f"sglang.srt.models.{kind.module}.{kind.owner}": kind
    for kind in KINDS
    if compat.IS_1 or kind.on_oldest
}


def seams() -> list[Seam]:
    """For patches that SGLang's own processor made. The vision runner calls a tower directly."""
    kinds = _KINDS.items() if TOWER.on else ()
    return [Seam(f"{path}.{kind.method}", _encode, kind.parameters) for path, kind in kinds]


def _encode(original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    if ours := STATE.of(Towers).get(owner):
        pixels, grids = *args, *(kwargs[name] for name in _kind_of(owner).parameters[len(args) :])
        return ours.from_processor(pixels, grids if isinstance(grids, list) else grids.tolist())
    _STOCK.add("unprepared")
    return original(owner, *args, **kwargs)


def _kind_of(module: Any) -> Any:
    """By the nearest of its classes that has one. None for any other module."""
    paths = (f"{each.__module__}.{each.__name__}" for each in type(module).__mro__)
    return next(filter(None, map(_KINDS.get, paths)), None)


def prepare(runner: Any) -> None:
    if not runner.pp_group.is_first_rank:
        return  # a later pipeline stage encodes nothing
    drafts = runner.is_draft_worker
    if drafts and not runner.spec_algorithm.is_standalone():
        return  # it takes the target's embeddings
    owner = next(filter(_kind_of, runner.model.modules()), None)
    reason: str | None = rules.NO_TOWER
    if owner is not None:
        reason = rules.why_not_on_this_server() or rules.why_not(_kind_of(owner), owner)
    if not drafts:
        status.zero("tower")
        status.decide("tower", reason, log=owner is not None)
    if reason is None:
        # A draft gets no graphs, to spare memory.
        STATE.of(Towers)[owner] = start(owner, graphs=not drafts)


@torch.no_grad()
def start(owner: Any, graphs: bool = True) -> Tower:
    """Checks and compiles the kernels, and captures the graphs."""
    ours = Tower(Forward(_kind_of(owner).parts(owner), LAYERS), _COUNTERS)
    check.check_kernels(ours.forward)
    if graphs and status.decide("tower.graphs", rules.why_no_graphs(ours.forward), log=False):
        ours.graphs = check.checked_graphs(ours.forward)
    return ours
