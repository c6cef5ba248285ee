"""Times contenders in turn, so that they share the machine's noise. Times are in microseconds."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from triton.testing import do_bench_cudagraph

Call = Callable[[], object]
Name = TypeVar("Name")


def in_turn(
    calls: Mapping[Name, Call], clock: Callable[[Call], float], rounds: int
) -> dict[Name, float]:
    turns = [[clock(call) for call in calls.values()] for _ in range(rounds)]
    return dict(zip(calls, map(statistics.median, zip(*turns, strict=True)), strict=True))


def on_gpu(calls: Mapping[Name, Call]) -> dict[Name, float]:
    """Replays graphs of many calls, so no host cost counts and small inputs stay in L2."""
    torch.cuda.synchronize()  # Triton times on a stream that would not wait for the inputs.
    return in_turn(calls, lambda call: 1e3 * do_bench_cudagraph(call, 3, return_mode="median"), 3)


def on_host(calls: Mapping[Name, Call], repeats: int = 1, wait: bool = False) -> dict[Name, float]:
    """Eager calls. The GPU's own time counts only with `wait`."""
    device = torch.cuda if torch.cuda.is_available() else torch.cpu

    def clock(call: Call) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if wait:
            device.synchronize()
        return 1e6 * (time.perf_counter() - start) / repeats

    return in_turn(calls, clock, 15)


def fastest(cases: Sequence[Mapping[Name, Call]]) -> Name:
    """One setting must serve every case, so the best geometric mean wins."""
    times = [on_gpu(calls) for calls in cases]
    return min(times[0], key=lambda name: math.prod(case[name] for case in times))
