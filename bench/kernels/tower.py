"""The vision tower beside SGLang's, at full size with random weights, and its rotary kernel."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from sglang_mm_resident._srt.tower import start
from sglang_mm_resident.kernels._vision_rotary import vision_rotary

from ..targets import Target
from . import timing, tower_models
from .report import Report

# In patches, a 1280 x 720 image and a 224 x 224 one; the head size; the small one's target.
MODELS = {
    "qwen2.5-vl": ((52, 92), (16, 16), 80, 0.4),
    "qwen3-vl": ((44, 80), (14, 14), 72, 0.5),
    "glm4v": ((52, 92), (16, 16), 128, 0.5),
    "glm-ocr": ((52, 92), (16, 16), 64, 0.5),
    "paddleocr-vl": ((52, 92), (16, 16), 72, 0.5),
}
# An A4 page at 200 dpi, as each document model's processor sizes it.
PAGES = {"glm-ocr": (168, 118), "paddleocr-vl": (84, 60)}
LARGE_LIMIT, BANDWIDTH_SHARE = 0.85, 0.7
_ROUNDS = 5

Call = Callable[[], object]


class Case(NamedTuple):
    name: str
    calls: dict[str, Call]
    judged: str
    limit: float


def measure() -> Report:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    report = Report(notes=[f"The tower's peer is SGLang {version('sglang')}, in bf16."])
    with tower_models.one_rank(device):
        cases = [case for family in MODELS for case in _prepare(report, family, device)]
        if device.type == "cuda":
            _time(report, cases)
        else:
            report.notes.append("With no GPU, small towers are compared for error, and not timed.")
    return report


def _prepare(report: Report, family: str, device: torch.device) -> Iterator[Case]:
    large, small, _, small_limit = MODELS[family]
    source = tower_models.reference(family, device, small=device.type == "cpu")
    stock = tower_models.stock(family, source, torch.bfloat16)
    ours = start(stock)
    towers = {"ours": lambda x, grid: ours.from_processor(x, grid.tolist()), "SGLang": stock}
    _errors(report, family, source, towers, [small] if device.type == "cpu" else [large, small])
    for name, frames, judged, limit in (
        ("one 720p image", [large], "GPU", LARGE_LIMIT),
        ("eight 720p images", [large] * 8, "GPU", LARGE_LIMIT),
        ("one 224 x 224 image", [small], "wall", small_limit),
        *([("one A4 page", [PAGES[family]], "GPU", 1.0)] if family in PAGES else []),
    ):
        inputs = tower_models.patches_for(source, _grid(frames)), _grid(frames)
        calls: dict[str, Call] = {key: partial(tower, *inputs) for key, tower in towers.items()}
        yield Case(f"{family}, {name}", calls, judged, limit)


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


def _time(report: Report, cases: list[Case]) -> None:
    # The profiler slows every later launch, so all that the host's clock measures comes first.
    clocked = [_clock(case.calls) for case in cases]
    for family in MODELS:
        _rotary(report, family)
    for case, times in zip(cases, clocked, strict=True):
        turns = [{name: _kernel_time(call) for name, call in case.calls.items()} for _ in range(3)]
        for name in case.calls:
            times[name]["GPU"] = statistics.median(turn[name] for turn in turns)
            row = {"case": case.name, "tower": name, **times[name]}
            report.tables.setdefault("Tower: milliseconds a call", []).append(row)
        ratio = times["ours"][case.judged] / times["SGLang"][case.judged]
        title = f"tower {case.judged} time over SGLang's, {case.name}"
        report.targets.append(Target(title, ratio, case.limit))


def _clock(calls: dict[str, Call]) -> dict[str, dict[str, float]]:
    rounds = [{name: _host_and_wall(call) for name, call in calls.items()} for _ in range(_ROUNDS)]
    return {
        name: {
            kind: statistics.median(each[name][index] for each in rounds)
            for index, kind in enumerate(("host", "wall"))
        }
        for name in calls
    }


def _host_and_wall(call: Call) -> tuple[float, float]:
    torch.cuda.synchronize()
    begun = time.perf_counter()
    call()
    returned = time.perf_counter()
    torch.cuda.synchronize()
    return 1e3 * (returned - begun), 1e3 * (time.perf_counter() - begun)


def _kernel_time(call: Call) -> float:
    """The sum over kernels and copies, so a GPU that waits for the host is not counted."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        call()
        torch.cuda.synchronize()
    return sum(each.self_device_time_total for each in profiled.key_averages()) / 1e3


def _rotary(report: Report, family: str) -> None:
    """Eight images' q and k are several times the L2 cache, so both contenders go to memory."""
    (height, width), _, head_size, _ = MODELS[family]
    rows = 8 * height * width
    qkv = torch.randn(rows, 3, 16, head_size, device="cuda").bfloat16()
    angles = torch.randn(rows, head_size // 2, device="cuda")
    cos_sin = torch.stack((angles.cos(), angles.sin()), dim=1)
    q_and_k = qkv[:, :2].contiguous()
    copy = partial(torch.empty_like(q_and_k).copy_, q_and_k)
    times = timing.on_gpu({"rotary": partial(vision_rotary, qkv, cos_sin), "copy": copy})
    share = times["copy"].median / times["rotary"].median
    row = {"model": family, "rows": rows} | {f"{name} us": t.median for name, t in times.items()}
    report.tables.setdefault("Vision rotary, beside a copy of q and k", []).append(row)
    title = f"vision rotary's share of copy bandwidth, {family}"
    report.targets.append(Target(title, share, BANDWIDTH_SHARE, at_least=True))
