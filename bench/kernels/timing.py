"""Times contenders in turn, so that they share the machine's noise."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from triton.testing import get_dram_gbps

from .report import Row

Call = Callable[[], object]
Name = TypeVar("Name")

# A graph repeats its call to last about this long, which hides the cost of starting it.
_GRAPH_MICROSECONDS = 1500


class Timing(NamedTuple):
    """Microseconds a call: the median, and the 20th and 80th percentiles."""

    median: float
    low: float
    high: float


def on_gpu(calls: Mapping[Name, Call], rounds: int = 11) -> dict[Name, Timing]:
    """Replays graphs of many calls, so no host cost counts and small inputs stay in L2."""
    graphs, repeats = {}, {}
    for name, call in calls.items():
        call()  # compiles
        estimate = min(_replay([_capture(call, 1)] * 3))
        repeats[name] = max(round(_GRAPH_MICROSECONDS / estimate), 1)
        graphs[name] = _capture(call, repeats[name])
    times = _replay(list(graphs.values()) * (1 + rounds))[len(graphs) :]  # the first round warms
    return {
        name: _summary([each / repeats[name] for each in times[index :: len(graphs)]])
        for index, name in enumerate(graphs)
    }


def on_host(calls: Mapping[Name, Call], rounds: int = 31, repeats: int = 50) -> dict[Name, Timing]:
    """What it costs Python to queue an eager call. The GPU's own time does not count."""
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            samples[name].append(1e6 * (time.perf_counter() - start) / repeats)
    return {name: _summary(times) for name, times in samples.items()}


def on_cpu(calls: Mapping[Name, Call], rounds: int) -> dict[Name, Timing]:
    """Torch code on one CPU thread."""
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(rounds):
            for name, call in calls.items():
                call()  # refills the caches that the last contender took
                start = time.perf_counter()
                call()
                samples[name].append(1e6 * (time.perf_counter() - start))
    finally:
        torch.set_num_threads(threads)
    return {name: _summary(times) for name, times in samples.items()}


def fastest(cases: Sequence[Mapping[Name, Timing]]) -> Name:
    """The contender with the best geometric mean over the cases."""
    return min(cases[0], key=lambda name: math.prod(case[name].median for case in cases))


def gpu_columns(timing: Timing, bytes_moved: float) -> Row:
    """`bytes_moved` is the least that the operation must read and write."""
    return {
        "median us": timing.median,
        "p20 us": timing.low,
        "p80 us": timing.high,
        "share of peak bandwidth": bytes_moved / (timing.median * 1e3) / get_dram_gbps(),
    }


def _capture(call: Call, repeats: int) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, does not stop to collect garbage and empty the allocator."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        try:
            for _ in range(repeats):
                call()
        finally:
            graph.capture_end()
    return graph


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    stream = torch.cuda.Stream()
    # cuBLAS sets itself up at a stream's first product, which it cannot do during a capture.
    with torch.cuda.stream(stream):
        square = torch.ones(16, 16, device="cuda")
        torch.mm(square, square)
    return stream


def _replay(graphs: list[torch.cuda.CUDAGraph]) -> list[float]:
    """Microseconds of each. All are queued before any is waited for, so the GPU never idles."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
    marks[0].record()
    for graph, mark in zip(graphs, marks[1:], strict=True):
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(marks)]


def _summary(times: list[float]) -> Timing:
    deciles = statistics.quantiles(times, n=10, method="inclusive")
    return Timing(deciles[4], deciles[1], deciles[7])
