"""Times kernels on a GPU under graph replay, and torch code on a CPU."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from triton.testing import do_bench_cudagraph, get_dram_gbps

from .report import Row

Call = Callable[[], object]


class Timing(NamedTuple):
    """Microseconds a call: the median, and the 20th and 80th percentiles."""

    median: float
    low: float
    high: float


def on_gpu(call: Call) -> Timing:
    """Replays a graph of many calls, so no host cost counts and small inputs stay in L2."""
    return Timing(*(1000 * ms for ms in do_bench_cudagraph(call, quantiles=[0.5, 0.2, 0.8])))


def gpu_columns(timing: Timing, bytes_moved: float) -> Row:
    """`bytes_moved` is the least that the operation must read and write."""
    return {
        "median us": timing.median,
        "p20 us": timing.low,
        "p80 us": timing.high,
        "share of peak bandwidth": bytes_moved / (timing.median * 1e3) / get_dram_gbps(),
    }


def on_cpu(calls: Mapping[str, Call], rounds: int) -> dict[str, Timing]:
    """On one thread. The contenders take turns, so that they share the machine's noise."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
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
    deciles = {name: statistics.quantiles(times, n=10) for name, times in samples.items()}
    return {name: Timing(cuts[4], cuts[1], cuts[7]) for name, cuts in deciles.items()}
