"""The MoE suite: our SiLU-multiply + FP8 kernel beside SGLang's."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch

from sglang_mm_resident.kernels._silu_fp8.launch import TABLE_NAME, Settings, table_key

from ..targets import Target
from . import moe_routed, timing
from .moe_contenders import (
    EVEN,
    GROUP_SIZE,
    OURS,
    OURS_TOLD,
    SGLANG,
    SGLANG_CUDA,
    SGLANG_CUDA_TOLD,
    SHAPES,
    SKEWED,
    WIDE,
    Inputs,
    Shape,
)
from .report import Report

# (mean tokens an expert, routing). At 2,048 every expert is full, so there is no skew.
CASES = [(4, EVEN), (32, EVEN), (256, EVEN), (2048, EVEN), (32, SKEWED)]
TUNING_CASES = [(4, SKEWED), (32, EVEN), (512, EVEN)]
CANDIDATES = [
    Settings(1, stages, blocks, programs)
    for stages, blocks, programs in itertools.product((2, 3, 4), (1, 2, 3, 4), (8, 12, 16, 32))
]
OF_THE_FASTEST = 1.03
# Not told how many rows to expect, one grid must serve every size, and none does so within 3%.
OF_THE_FASTEST_UNTOLD = 1.08
LEAD_UNDER_SKEW = 9


def measure() -> Report:
    report = Report()
    if _has_nvidia_fp8():
        moe_routed.time_on_gpu(report)
        time_on_gpu(report, SHAPES, CASES)
    else:
        report.notes.append("SiLU + FP8 is not timed: its peers need an NVIDIA GPU with e4m3.")
    return report


def time_on_gpu(report: Report, shapes: Sequence[Shape], cases: Sequence[tuple[int, str]]) -> None:
    rows = report.tables[f"SiLU + FP8 on {torch.cuda.get_device_name()}, bf16: graph replay"] = []
    for shape in _that_fit(shapes, report.notes):
        inputs = Inputs(shape, "cuda")
        for mean, routing in cases:
            inputs.route(mean, routing)
            times = timing.on_gpu(inputs.contenders())
            for name, each in times.items():
                row = {"shape": shape.name, "mean tokens": mean, "routing": routing, "kernel": name}
                row |= timing.gpu_columns(each, shape.bytes_moved(mean))
                rows.append(row | {"time / SGLang CUDA's": each.median / times[SGLANG_CUDA].median})
            report.targets += targets(shape, mean, routing, times)
        del inputs


def targets(
    shape: Shape, mean: int, routing: str, times: Mapping[str, timing.Timing]
) -> Iterator[Target]:
    label = f"SiLU + FP8, {shape.name}, {mean} tokens, {routing}"
    untold = (SGLANG, SGLANG_CUDA)
    for name, peers, limit in (
        (OURS_TOLD, (*untold, SGLANG_CUDA_TOLD), OF_THE_FASTEST),
        (OURS, untold, OF_THE_FASTEST_UNTOLD),
    ):
        ratio = times[name].median / min(times[peer].median for peer in peers)
        yield Target(f"{label}, {name} / SGLang's fastest", ratio, limit)
    if shape == WIDE and routing == SKEWED:
        lead = times[SGLANG_CUDA].median / times[OURS].median
        yield Target(f"{label}, speed-up on {SGLANG_CUDA}", lead, LEAD_UNDER_SKEW, at_least=True)


def _has_nvidia_fp8() -> bool:
    nvidia = torch.cuda.is_available() and torch.version.hip is None
    return nvidia and torch.cuda.get_device_capability() >= (8, 9)


def _that_fit(shapes: Sequence[Shape], notes: list[str]) -> Iterator[Shape]:
    for shape in shapes:
        torch.cuda.empty_cache()
        needed = 1.5 * shape.bytes_moved(shape.capacity)
        if needed < torch.cuda.mem_get_info()[0]:
            yield shape
        else:
            notes.append(f"{shape.name} is not timed: it needs {needed / 2**30:.0f} GiB free.")


def tune() -> dict[str, dict[str, dict[str, int]]]:
    notes = [] if _has_nvidia_fp8() else ["SiLU + FP8 is tuned only on an NVIDIA GPU with e4m3."]
    table = {
        table_key(shape.hidden, GROUP_SIZE): dataclasses.asdict(best_settings(shape, "cuda"))
        for shape in _that_fit(() if notes else SHAPES, notes)
    }
    for note in notes:
        print(note)
    return {TABLE_NAME: table}


def best_settings(shape: Shape, device: str) -> Settings:
    """One setting must serve every routing, so the best geometric mean wins."""
    inputs, times = Inputs(shape, device), []
    for case in TUNING_CASES:
        inputs.route(*case)
        for told in (False, True):
            times.append(timing.on_gpu({each: inputs.ours(each, told) for each in CANDIDATES}))
    return timing.fastest(times)
