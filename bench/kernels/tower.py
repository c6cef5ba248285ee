"""The vision tower beside SGLang's, at full size with random weights, and its rotary kernel."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from sglang_mm_resident._srt.tower.hooks import start
from sglang_mm_resident.kernels._vision_rotary.op import vision_rotary

from ..targets import Target
from . import timing, tower_models
from .report import Report

# A 1280 x 720 image and a 224 x 224 one in patches, and the limit on the small one's wall time.
MODELS = {"qwen2.5-vl": ((52, 92), (16, 16), 0.4), "qwen3-vl": ((44, 80), (14, 14), 0.5)}
LARGE_LIMIT, BANDWIDTH_SHARE = 0.85, 0.7
_ROUNDS = 7

Call = Callable[[], object]


def measure() -> Report:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    report = Report(notes=[f"The tower's peer is SGLang {version('sglang')}, in bf16."])
    if not on_gpu:
        report.notes.append("With no GPU, small towers are compared for error, and none is timed.")
    for family, (large, small, small_limit) in MODELS.items():
        with tower_models.one_rank(device):
            source = tower_models.reference(family, device, small=not on_gpu)
            stock = tower_models.stock(family, source, torch.bfloat16)
            towers = {"ours": start(stock), "SGLang": stock}
            _errors(report, family, source, towers, [large, small] if on_gpu else [small])
            if on_gpu:
                for name, frames, judged, limit in (
                    ("one 720p image", [large], "GPU", LARGE_LIMIT),
                    ("eight 720p images", [large] * 8, "GPU", LARGE_LIMIT),
                    ("one 224 x 224 image", [small], "wall", small_limit),
                ):
                    ratios = _times(report, f"{family}, {name}", source, towers, frames)
                    title = f"tower {judged} time over SGLang's, {family}, {name}"
                    report.targets.append(Target(title, ratios[judged], limit))
                _rotary(report, family, towers["ours"].encoder, 8 * large[0] * large[1])
    return report


def _grid(frames: list[tuple[int, int]]) -> torch.Tensor:
    return torch.tensor([(1, *frame) for frame in frames])


def _errors(report: Report, family: str, source: Any, towers: dict[str, Any], frames: list) -> None:
    grid = _grid(frames)
    patches = tower_models.patches_for(source, grid)
    right = tower_models.truth(source, patches, grid)
    errors = {name: tower_models.error(run(patches, grid), right) for name, run in towers.items()}
    title = "Tower: relative error from Transformers' fp32"
    report.tables.setdefault(title, []).append({"model": family, **errors})
    ratio = errors["ours"] / errors["SGLang"]
    report.targets.append(Target(f"tower error over SGLang's, {family}", ratio, 1.0))


def _times(
    report: Report, case: str, source: Any, towers: dict[str, Any], frames: list
) -> dict[str, float]:
    grid = _grid(frames)
    patches = tower_models.patches_for(source, grid)
    calls = {name: partial(tower, patches, grid) for name, tower in towers.items()}
    rounds = [{name: _host_and_wall(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
    times = {}
    for name, call in calls.items():
        host, wall = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        times[name] = {"GPU": _kernel_time(call), "wall": wall, "host": host}
        row = {"case": case, "tower": name, **times[name]}
        report.tables.setdefault("Tower: milliseconds a call", []).append(row)
    return {kind: ours / times["SGLang"][kind] for kind, ours in times["ours"].items()}


def _host_and_wall(call: Call) -> tuple[float, float]:
    torch.cuda.synchronize()
    begun = time.perf_counter()
    call()
    returned = time.perf_counter()
    torch.cuda.synchronize()
    return 1e3 * (returned - begun), 1e3 * (time.perf_counter() - begun)


def _kernel_time(call: Call, repeats: int = 3) -> float:
    """The sum over kernels and copies, so a GPU that waits for the host is not counted."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        for _ in range(repeats):
            call()
            torch.cuda.synchronize()
    return sum(each.self_device_time_total for each in profiled.key_averages()) / repeats / 1e3


def _rotary(report: Report, family: str, encoder: Any, rows: int) -> None:
    """Eight images' q and k are several times the L2 cache, so both contenders go to memory."""
    qkv = torch.randn(rows, 3, encoder.heads, encoder.head_size, device="cuda").bfloat16()
    angles = torch.randn(rows, encoder.head_size // 2, device="cuda")
    cos_sin = torch.stack((angles.cos(), angles.sin()), dim=1)
    q_and_k = qkv[:, :2].contiguous()
    copy = partial(torch.empty_like(q_and_k).copy_, q_and_k)
    times = timing.on_gpu({"rotary": partial(vision_rotary, qkv, cos_sin), "copy": copy})
    share = times["copy"].median / times["rotary"].median
    row = {"model": family, "rows": rows} | {f"{name} us": t.median for name, t in times.items()}
    report.tables.setdefault("Vision rotary, beside a copy of q and k", []).append(row)
    title = f"vision rotary's share of copy bandwidth, {family}"
    report.targets.append(Target(title, share, BANDWIDTH_SHARE, at_least=True))
