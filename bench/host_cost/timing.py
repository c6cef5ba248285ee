"""Times every step on the SGLang that this process imports, and prints the rows as JSON."""

import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any

import torch
from sglang.srt.runtime_context import get_context
from sglang.srt.utils import get_device

from sglang_mm_resident.kernels._backend import INTERPRETING, backend_name

from .steps import KINDS, steps

SIZES = (1, 32, 256, 1024)
_ROUNDS = 41
_ROUND_SECONDS = 0.002


def _microseconds(calls: Sequence[Callable[[], object]], repeats: int, device: str) -> float:
    first, second = calls
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        first()
        second()
    return (time.perf_counter() - start) / (2 * repeats) * 1e6


def _measure(kind: str, device: str) -> Iterator[dict[str, Any]]:
    """Every round times each size and side once, so that drift hits them all alike."""
    calls, repeats = {}, {}
    for size in SIZES:
        pair = steps(kind, size, device)
        for side in ("stock", "ours"):
            calls[size, side] = [step.bind(stock=side == "stock") for step in pair]
        for stock, ours in zip(calls[size, "stock"], calls[size, "ours"], strict=True):
            if not torch.equal(stock(), ours()):
                raise SystemExit(f"{kind} at batch {size}: our positions differ from stock's")
    gc.freeze()  # as SGLang's server does once it has started
    for key, call in calls.items():
        repeats[key] = max(1, round(_ROUND_SECONDS * 1e6 / 2 / _microseconds(call, 3, device)))
    times: dict[tuple[int, str], list[float]] = {key: [] for key in calls}
    for _ in range(_ROUNDS):
        for key, call in calls.items():
            times[key].append(_microseconds(call, repeats[key], device))
    for size in SIZES:
        medians = {f"{s}_us": statistics.median(times[size, s]) for s in ("stock", "ours")}
        yield {"step": kind, "batch": size, **medians}


def main() -> None:
    device = get_device() if torch.accelerator.is_available() else "cpu"
    torch.set_num_threads(1)  # as in SGLang's GPU workers
    backend = backend_name(torch.empty(0, device=device)) + " (interpreted)" * INTERPRETING
    labels = {"sglang": version("sglang"), "device": device, "backend": backend}
    with get_context().override_server_args():
        print(json.dumps([labels | row for kind in KINDS for row in _measure(kind, device)]))


if __name__ == "__main__":
    main()
