"""The vision tower beside SGLang's, at full size with random weights, and its rotary kernel."""

from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from sglang_mm_resident.kernels._vision_rotary import vision_rotary

from ..errors import note
from . import timing
from .report import Report

# In patches, a 1280 x 720 image and a 224 x 224 one; and the small one's share of SGLang's time.
_MODELS = {
    "qwen2.5-vl": ((52, 92), (16, 16), 0.4),
    "qwen3-vl": ((44, 80), (14, 14), 0.5),
    "glm4v": ((52, 92), (16, 16), 0.5),
    "glm-ocr": ((52, 92), (16, 16), 0.5),
    "paddleocr-vl": ((52, 92), (16, 16), 0.5),
}
# An A4 page at 200 dpi, as each document model's processor sizes it.
_PAGES = {"glm-ocr": (168, 118), "paddleocr-vl": (84, 60)}
_LARGE_LIMIT, _OF_A_COPY = 0.85, 1 / 0.7


def measure(report: Report) -> None:
    from . import tower_models  # It imports SGLang's models.

    with tower_models.one_rank(torch.device("cuda")):
        profiled = [case for family in _MODELS for case in _compare(report, tower_models, family)]
        # The profiler slows every later launch, so all that the host's clock measures came first.
        for case, calls, limit in profiled:
            report.add("Tower, us of kernels", case, timing.in_turn(calls, _kernel_time, 3), limit)


def _compare(report: Report, models: Any, family: str) -> list[tuple[str, dict[str, Any], float]]:
    """Returns the cases that are left to profile."""
    from sglang_mm_resident._srt.tower import start

    def calls_on(*frames: tuple[int, int]) -> dict[str, Any]:
        grid = torch.tensor([(1, *frame) for frame in frames])
        patches = models.patches_for(source, grid)
        ours = partial(tower.from_processor, patches, grid.tolist())
        return {"ours": ours, "SGLang": partial(stock, patches, grid)}

    note(f"The tower of {family}")
    large, small, small_limit = _MODELS[family]
    source = models.reference(family, torch.device("cuda"))
    tower = start(stock := models.stock(family, source, torch.bfloat16))
    both = calls_on(large, small)
    right = models.truth(source, *both["SGLang"].args)
    errors = {name: models.error(call(), right) for name, call in both.items()}
    report.add("Tower, relative error from Transformers in fp32", family, errors, 1.0)
    times = timing.on_host(calls_on(small), wait=True)
    report.add("Tower, us from call to result, at 224 x 224", family, times, small_limit)
    _rotary(report, family, 8 * large[0] * large[1], tower.forward.size)
    return [
        (f"{family}, one 720p image", calls_on(large), _LARGE_LIMIT),
        (f"{family}, eight", calls_on(*[large] * 8), _LARGE_LIMIT),
        *([(f"{family}, one A4 page", calls_on(_PAGES[family]), 1.0)] if family in _PAGES else []),
    ]


def _kernel_time(call: timing.Call) -> float:
    """The sum over kernels and copies, so a GPU that waits for the host is not counted."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        call()
        torch.cuda.synchronize()
    events = profiled.profiler.kineto_results.events()  # `key_averages` takes seconds
    return sum(each.duration_ns() for each in events if each.device_type().name == "CUDA") / 1e3


def _rotary(report: Report, family: str, rows: int, head_size: int) -> None:
    """Eight images' q and k are several times the L2 cache, so both contenders go to memory."""
    qkv = torch.randn(rows, 3, 16, head_size, dtype=torch.bfloat16, device="cuda")
    cos_sin, q_and_k = torch.rand(rows, 2, head_size // 2, device="cuda"), qkv[:, :2].contiguous()
    copy = partial(torch.empty_like(q_and_k).copy_, q_and_k)
    times = timing.on_gpu({"ours": partial(vision_rotary, qkv, cos_sin), "a copy": copy})
    report.add("Vision rotary, us", family, times, _OF_A_COPY)
