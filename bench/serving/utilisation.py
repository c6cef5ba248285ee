"""How busy this machine's GPU is during a load, as NVIDIA's driver reports it."""

import contextlib
import statistics
import threading
from collections.abc import Iterator
from urllib.parse import urlsplit

import pynvml

from ..errors import note

_LOCAL = ("127.0.0.1", "localhost", "::1", "0.0.0.0")
_LAG_S = 0.2  # A reading is of the period before it, so the first would be of the idle GPU.
_PERIOD_S = 0.05


@contextlib.contextmanager
def watch(url: str) -> Iterator[dict[str, float]]:
    """Once the block ends, the dictionary holds `gpu_busy`, if there was a GPU to read."""
    figures: dict[str, float] = {}
    done = threading.Event()
    thread = threading.Thread(target=_sample, args=(url, done, figures))
    thread.start()
    try:
        yield figures
    finally:
        done.set()
        thread.join()


def _sample(url: str, done: threading.Event, figures: dict[str, float]) -> None:
    if urlsplit(url).hostname not in _LOCAL:
        return
    readings: list[list[int]] = []
    try:
        pynvml.nvmlInit()
        gpus = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
        while gpus and not done.wait(_PERIOD_S if readings else _LAG_S):
            readings.append([pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu for gpu in gpus])
    except pynvml.NVMLError_LibraryNotFound:  # no NVIDIA GPU
        return
    except pynvml.NVMLError as error:
        note(f"warning: cannot read how busy the GPU is: {error}")
        return
    if readings:  # The server may use only some of the GPUs.
        figures["gpu_busy"] = max(map(statistics.fmean, zip(*readings, strict=True))) / 100
