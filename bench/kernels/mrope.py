"""The MRoPE suite: ours beside SGLang's kernels and plain torch."""

import dataclasses
import functools
import statistics
from collections.abc import Iterator, Sequence
from importlib.metadata import version

import torch

from sglang_mm_resident.kernels._mrope import launch
from sglang_mm_resident.kernels._mrope.op import checked_call

from ..targets import Target
from . import timing
from .mrope_contenders import OURS, SGLANG, SHAPES, TORCH, Inputs, Shape
from .report import Report
from .timing import Timing

TOKENS = (1, 32, 256, 8192)
DECODE_TOKENS = 256  # up to here, a launch costs more than its bytes
# The most of SGLang's time that ours may take.
EACH, IN_GEOMETRIC_MEAN, FUSED, ON_THE_HOST = 1.0, 0.9, 0.6, 1.0
TWIN_SPEEDUP = 1.5

Times = dict[tuple[Shape, int], dict[str, Timing]]


def measure() -> Report:
    report = Report()
    if torch.cuda.is_available():
        time_on_gpu(report, TOKENS)
        time_on_host(report)
    else:
        time_twin(report)
        report.notes.append("There is no GPU, so the MRoPE kernel is not timed.")
    packages = ["sglang", "triton", "torch"]
    report.notes.append(", ".join(f"{name} {version(name)}" for name in packages))
    return report


def time_on_gpu(report: Report, token_counts: Sequence[int]) -> None:
    times = {
        (shape, tokens): timing.on_gpu(Inputs(shape, tokens, "cuda").contenders())
        for shape in SHAPES
        for tokens in token_counts
    }
    report.tables[f"MRoPE on {torch.cuda.get_device_name()}, bf16: graph replay, back to back"] = [
        {"shape": shape.name, "tokens": tokens, "kernel": name}
        | timing.gpu_columns(each, 2 * tokens * shape.rotated_bytes)
        | {"time / SGLang's": each.median / by_name[_peer_of(name)].median}
        for (shape, tokens), by_name in times.items()
        for name, each in by_name.items()
    ]
    report.targets += gpu_targets(times)


def _peer_of(name: str) -> str:
    return name.replace(OURS, SGLANG) if name.startswith((OURS, SGLANG)) else SGLANG


def gpu_targets(times: Times) -> Iterator[Target]:
    ratios = []
    for (shape, tokens), by_name in times.items():
        label, fusion = f"MRoPE, {shape.name}, {tokens} tokens", shape.fusions[-1]
        ratios.append(by_name[OURS].median / by_name[SGLANG].median)
        yield Target(f"{label}, time / SGLang's", ratios[-1], EACH)
        if tokens <= DECODE_TOKENS:
            ratio = by_name[OURS + fusion].median / by_name[SGLANG + fusion].median
            yield Target(f"{label},{fusion}, time / SGLang's", ratio, FUSED)
    mean = statistics.geometric_mean(ratios)
    yield Target("MRoPE, geometric mean of time / SGLang's", mean, IN_GEOMETRIC_MEAN)


def time_on_host(report: Report) -> None:
    rows = report.tables["MRoPE, 32 tokens: host microseconds of an eager call"] = []
    for shape in SHAPES:
        calls = Inputs(shape, 32, "cuda").eager_contenders()
        times = {name: each.median for name, each in timing.on_host(calls).items()}
        rows.append({"shape": shape.name} | times)
        ratio = max(time / times[SGLANG] for name, time in times.items() if name != SGLANG)
        name = f"MRoPE, {shape.name}, host time / SGLang's"
        report.targets.append(Target(name, ratio, ON_THE_HOST))


def time_twin(report: Report, tokens_in_all: int = 32768) -> None:
    rows = report.tables["MRoPE on one CPU thread, bf16: our torch twin and SGLang's native"] = []
    for shape in SHAPES:
        for tokens in (32, 512):
            calls = Inputs(shape, tokens, "cpu").contenders()
            rounds = tokens_in_all // tokens
            times = timing.on_cpu({name: calls[name] for name in (OURS, TORCH)}, rounds)
            ours, stock = times[OURS].median / 1000, times[TORCH].median / 1000
            row = {"shape": shape.name, "tokens": tokens, "ours ms": ours, "SGLang ms": stock}
            rows.append(row | {"speed-up": stock / ours})
            name = f"MRoPE twin, {shape.name}, {tokens} tokens, speed-up on SGLang's native"
            report.targets.append(Target(name, stock / ours, TWIN_SPEEDUP, at_least=True))


def tune(
    device: str = "cuda", shapes: Sequence[Shape] = SHAPES
) -> dict[str, dict[str, dict[str, int]]]:
    """One setting must serve every token count, so the best geometric mean over TOKENS wins."""
    table = {}
    candidates = [launch.Settings(warps) for warps in launch.WARP_CHOICES]
    for shape in (split for whole in shapes for split in _tensor_parallel_splits(whole)):
        sizes = [Inputs(shape, tokens, device) for tokens in TOKENS]
        for fusion in ("", *shape.fusions):
            times = []
            for inputs in sizes:
                tensors, geometry, eps = checked_call(**inputs.our_keywords(fusion))
                plans = {each: launch.plan(tensors, geometry, eps, each) for each in candidates}
                calls = {each: functools.partial(plans[each], *tensors) for each in candidates}
                times.append(timing.on_gpu(calls))
            table[launch.table_key(geometry)] = dataclasses.asdict(timing.fastest(times))
    return {launch.TABLE_NAME: table}


def _tensor_parallel_splits(shape: Shape) -> Iterator[Shape]:
    for ranks in (1, 2, 4, 8):
        if shape.q_heads % ranks == 0:
            k_heads = max(shape.k_heads // ranks, 1)
            yield dataclasses.replace(shape, q_heads=shape.q_heads // ranks, k_heads=k_heads)
