"""The MoE suite: our SiLU-multiply + FP8 kernel beside SGLang's and vLLM's."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from sglang_mm_resident.kernels._silu_fp8.launch import TABLE_NAME, Settings, table_key

from ..targets import Target
from . import aot, timing
from .moe_contenders import (
    EVEN,
    GROUP_SIZE,
    OURS,
    OURS_PACKED,
    SGLANG,
    SGLANG_CUDA,
    SHAPES,
    SKEWED,
    VLLM,
    VLLM_UNTUNED,
    WIDE,
    Inputs,
    Shape,
    vllm_moe,
)
from .moe_counts import Loop, Schedule, token_loop
from .report import Report, Row

# (mean tokens an expert, routing). At 2,048 every expert is full, so there is no skew.
CASES = [*itertools.product((4, 8, 32, 128, 512), (EVEN, SKEWED)), (2048, EVEN)]
TUNING_CASES = [(4, SKEWED), (32, EVEN), (512, EVEN)]
CANDIDATES = [
    Settings(1, stages, blocks, programs)
    for stages, blocks, programs in itertools.product((1, 2, 3, 4), (1, 2, 4), (8, 16, 32))
]
# sm_80 has no e4m3.
TARGETS = ("sm_90", "sm_100")


def measure() -> Report:
    report = Report()
    count(report, TARGETS)
    if torch.cuda.is_available():
        time_on_gpu(report, SHAPES, CASES)
    report.notes.append(
        "A serial path is one program's. Ours are all resident at once; a larger grid runs in "
        "waves, which its path leaves out."
    )
    if not vllm_moe():
        report.notes.append("vLLM is not installed, so it is left out.")
    return report


def count(report: Report, targets: Sequence[str]) -> None:
    for shape in SHAPES:
        schedules = {
            name: Schedule(name, shape, *aot.capture(call))
            for name, call in Inputs(shape, "meta").triton_contenders().items()
        }
        for target in targets:
            loops = {name: token_loop(each, target) for name, each in schedules.items()}
            title = f"SiLU + FP8, {shape.name}, on {target}, bf16: static counts, not times"
            report.tables[title] = [_loop_row(schedules[name], loops[name]) for name in loops]
            if target == "sm_90":
                report.targets += loop_targets(shape, loops)
        title = f"SiLU + FP8, {shape.name}: elements on the longest serial path, with 132 SMs"
        report.tables[title] = list(_path_rows(shape, schedules))
        report.targets.append(path_target(schedules[OURS]))


def _loop_row(schedule: Schedule, loop: Loop) -> Row:
    return {
        "kernel": schedule.name,
        "loop instructions an element": round(loop.per_element, 1),
        "instructions outside": loop.outside,
        "load bits": loop.load_bits,
        "prefetch": "yes" if loop.prefetches else "no",
        "registers": loop.registers,
        "spill bytes": loop.spill_bytes,
        "programs": schedule.launch.programs,
    }


def _path_rows(shape: Shape, schedules: dict[str, Schedule]) -> Iterator[Row]:
    for mean, routing in CASES:
        counts = shape.counts(mean, routing)
        yield {"mean tokens": mean, "routing": routing} | {
            name: round(schedules[name].longest_path(counts))
            for name in (OURS, SGLANG, VLLM)
            if name in schedules
        }


def loop_targets(shape: Shape, loops: dict[str, Loop]) -> Iterator[Target]:
    """Each figure is the worse of our two scale formats."""
    label = f"SiLU + FP8, {shape.name}, sm_90"
    ours = [loops[OURS], loops[OURS_PACKED]]
    cost = max(each.per_element for each in ours)
    yield Target(f"{label}, loop instructions / SGLang's", cost / loops[SGLANG].per_element, 0.8)
    if shape == WIDE and VLLM_UNTUNED in loops:
        ratio = loops[VLLM_UNTUNED].per_element / cost
        yield Target(f"{label}, untuned vLLM's loop instructions / ours", ratio, 3, at_least=True)
    yield Target(f"{label}, loops with a narrow load", sum(x.load_bits < 128 for x in ours), 0)
    yield Target(f"{label}, loops without prefetch", sum(not x.prefetches for x in ours), 0)
    yield Target(f"{label}, spill bytes", max(each.spill_bytes for each in ours), 0)


def path_target(schedule: Schedule) -> Target:
    shape = schedule.shape
    one_full_expert = [shape.capacity] + [0] * (shape.experts - 1)
    ratio = schedule.longest_path(one_full_expert) / (shape.capacity * GROUP_SIZE)
    name = f"SiLU + FP8, {shape.name}, one full expert: serial path / one program a group's"
    return Target(name, ratio, 1 / 8)


def time_on_gpu(report: Report, shapes: Sequence[Shape], cases: Sequence[tuple[int, str]]) -> None:
    if not _has_nvidia_fp8():
        report.notes.append("SiLU + FP8 is not timed: its peers need an NVIDIA GPU with e4m3.")
        return
    rows = report.tables[f"SiLU + FP8 on {torch.cuda.get_device_name()}, bf16: graph replay"] = []
    for shape in _that_fit(shapes, report.notes):
        inputs = Inputs(shape, "cuda")
        calls = inputs.triton_contenders() | inputs.cuda_contenders()
        for mean, routing in cases:
            inputs.route(mean, routing)
            times = {name: timing.on_gpu(call) for name, call in calls.items()}
            for name, each in times.items():
                row = {"shape": shape.name, "mean tokens": mean, "routing": routing, "kernel": name}
                row |= timing.gpu_columns(each, shape.bytes_moved(mean))
                rows.append(row | {"time / SGLang CUDA's": each.median / times[SGLANG_CUDA].median})


def _has_nvidia_fp8() -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 9)


def _that_fit(shapes: Sequence[Shape], notes: list[str]) -> Iterator[Shape]:
    for shape in shapes:
        torch.cuda.empty_cache()
        # Room for vLLM's CUDA wrapper too, which allocates outputs of its own.
        needed = 1.5 * shape.bytes_moved(shape.capacity)
        if needed < torch.cuda.mem_get_info()[0]:
            yield shape
        else:
            notes.append(f"{shape.name} is not timed: it needs {needed / 2**30:.0f} GiB free.")


def tune() -> dict[str, dict[str, dict[str, int]]]:
    notes = [] if _has_nvidia_fp8() else ["SiLU + FP8 is tuned only on an NVIDIA GPU with e4m3."]
    table = {
        table_key(shape.hidden, GROUP_SIZE): dataclasses.asdict(
            best_settings(Inputs(shape, "cuda"), lambda call: timing.on_gpu(call).median)
        )
        for shape in _that_fit(() if notes else SHAPES, notes)
    }
    for note in notes:
        print(note)
    return {TABLE_NAME: table}


def best_settings(inputs: Inputs, cost: Callable[[timing.Call], float]) -> Settings:
    """One setting must serve every routing, so the best geometric mean wins."""

    def costs(settings: Settings) -> Iterator[float]:
        for case in TUNING_CASES:
            inputs.route(*case)
            yield cost(inputs.ours(settings))

    return min(CANDIDATES, key=lambda settings: math.prod(costs(settings)))
