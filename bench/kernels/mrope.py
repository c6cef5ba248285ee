"""The MRoPE suite: ours beside SGLang's Triton kernel, vLLM's and plain torch."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version

import torch

from sglang_mm_resident.kernels._mrope import launch as mrope_launch
from sglang_mm_resident.kernels._mrope import op as mrope_op

from ..targets import Target
from . import aot, timing
from .mrope_contenders import (
    OURS,
    QWEN3,
    QWEN25_7B,
    QWEN25_32B,
    SGLANG,
    SHAPES,
    TORCH,
    Inputs,
    Shape,
    vllm_mrope,
)
from .report import Report, Row, count_columns
from .sass import Counts

TOKENS = (1, 32, 512, 8192)
# The most of SGLang's (warp instructions, global loads) that ours may take on sm_90.
LIMITS = {QWEN25_7B: (1, 1 / 3), QWEN25_32B: (1, 1 / 3), QWEN3: (1 / 2, 1 / 10)}
TWIN_SPEEDUP = 1.5
_WARP_VECTOR_BYTES = 32 * 16


def measure() -> Report:
    report = Report()
    count(report, aot.NVIDIA_TARGETS)
    time_twin(report)
    if torch.cuda.is_available():
        time_on_gpu(report, TOKENS)
    packages = ["sglang", "triton", "torch"] + ["vllm"] * bool(vllm_mrope())
    report.notes.append(", ".join(f"{name} {version(name)}" for name in packages))
    report.notes.append(
        "vLLM's counts leave out the gather and the copies that it launches before its kernel."
        if vllm_mrope()
        else "vLLM is not installed, so it is left out."
    )
    return report


def count(report: Report, targets: Sequence[str]) -> None:
    for target in targets:
        rows = report.tables[f"MRoPE on {target}, bf16: static counts per token, not times"] = []
        for shape in SHAPES:
            counts = _counts(shape, target)
            rows += _count_rows(shape, counts)
            if target == "sm_90":
                report.targets += count_targets(shape, counts)


def _counts(shape: Shape, target: str) -> dict[str, list[Counts]]:
    """For each Triton contender, the per-token counts of what it launches at each of TOKENS."""
    counts: dict[str, list[Counts]] = {}
    for tokens in TOKENS:
        for name, call in Inputs(shape, tokens, "meta").contenders().items():
            if name != TORCH:
                (launch,) = aot.capture(call)
                counts.setdefault(name, []).append(launch.count(target).per(tokens))
    return counts


def _count_rows(shape: Shape, counts: dict[str, list[Counts]]) -> Iterator[Row]:
    """Token counts with equal figures share a row."""
    for name, series in counts.items():
        for index, each in enumerate(series):
            if each not in series[:index]:
                tokens = [n for n, other in zip(TOKENS, series, strict=True) if other == each]
                yield {"shape": shape.name, "kernel": name, "tokens": tokens} | count_columns(each)


def count_targets(shape: Shape, counts: dict[str, list[Counts]]) -> Iterator[Target]:
    """Each figure is the worst over the token counts."""
    label = f"MRoPE, {shape.name}, sm_90"
    if shape in LIMITS:
        pairs = list(zip(counts[OURS], counts[SGLANG], strict=True))
        ratio = max(ours.instructions / stock.instructions for ours, stock in pairs)
        yield Target(f"{label}, instructions / SGLang's", ratio, LIMITS[shape][0])
        ratio = max(sum(ours.loads.values()) / sum(stock.loads.values()) for ours, stock in pairs)
        yield Target(f"{label}, loads / SGLang's", ratio, LIMITS[shape][1])
    variants = [each for name in counts if name.startswith(OURS) for each in counts[name]]
    needed = math.ceil(shape.rotated_bytes / _WARP_VECTOR_BYTES)
    narrow = max(
        max(needed - each.loads.get(128, 0), 0)
        + sum(n for bits, n in each.stores.items() if bits < 128)
        for each in variants
    )
    yield Target(f"{label}, accesses to q and k under 128 bits", narrow, 0)
    yield Target(f"{label}, spill bytes", max(each.spill_bytes for each in variants), 0)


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


def time_on_gpu(report: Report, token_counts: Sequence[int]) -> None:
    rows = report.tables[f"MRoPE on {torch.cuda.get_device_name()}, bf16: graph replay"] = []
    for shape in SHAPES:
        for tokens in token_counts:
            calls = Inputs(shape, tokens, "cuda").contenders()
            times = {name: timing.on_gpu(call) for name, call in calls.items()}
            for name, each in times.items():
                row = {"shape": shape.name, "tokens": tokens, "kernel": name}
                row |= timing.gpu_columns(each, 2 * tokens * shape.rotated_bytes)
                rows.append(row | {"time / SGLang's": each.median / times[SGLANG].median})


def tune(
    cost: Callable[[timing.Call], float] = lambda call: timing.on_gpu(call).median,
    device: str = "cuda",
    shapes: Sequence[Shape] = SHAPES,
) -> dict[str, dict[str, dict[str, int]]]:
    """One setting must serve every token count, so the best geometric mean over TOKENS wins."""
    table = {}
    for shape in (split for whole in shapes for split in _tensor_parallel_splits(whole)):
        sizes = [Inputs(shape, tokens, device).our_keywords().values() for tokens in TOKENS]
        for variant in zip(*sizes, strict=True):
            calls = [mrope_op.checked_call(**keywords) for keywords in variant]
            costs = {
                settings: math.prod(
                    cost(functools.partial(mrope_launch.rotate, *call, settings)) for call in calls
                )
                for settings in map(mrope_launch.Settings, mrope_launch.WARP_CHOICES)
            }
            key = mrope_launch.table_key(calls[0][1])
            table[key] = dataclasses.asdict(min(costs, key=costs.__getitem__))
    return {"mrope": table}


def _tensor_parallel_splits(shape: Shape) -> Iterator[Shape]:
    for ranks in (1, 2, 4, 8):
        if shape.q_heads % ranks == 0:
            k_heads = max(shape.k_heads // ranks, 1)
            yield dataclasses.replace(shape, q_heads=shape.q_heads // ranks, k_heads=k_heads)
