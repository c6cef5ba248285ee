"""What a request of many or large images costs the front process, on a tiny model, beside stock."""

import argparse
import base64
import io
import itertools
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import requests
import torch
from PIL import Image as pil

from .harness import checkpoint
from .harness.prompts import Image, Prompt
from .harness.server import Server, serve
from .harness.signals import unwind_on_signals

# Attention is quadratic, so even a linear media path costs a little more for each image.
MOST_GROWTH = 1.5
_CONTEXT = 16384
# Every image is served as one token, so that the model's own time stays small.
_SIZES = '{"image": {"min_pixels": 784, "max_pixels": 784}}'


class Load(NamedTuple):
    requests: int
    images: int
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.requests} x {self.images} of {self.width} x {self.height}"


USUAL, TENFOLD = Load(1, 40, 56, 56), Load(1, 400, 56, 56)
LOADS = (
    *(USUAL, TENFOLD, Load(1, 4096, 56, 56)),
    *(Load(1, 8, 3000, 2000), Load(1, 80, 3000, 2000)),
    *(Load(4, 1, 4100, 4100), Load(4, 1, 13000, 13000)),
)


class Cost(NamedTuple):
    seconds: float
    growth: int  # of the front process's resident memory, at its peak
    hold: float  # the longest that the event loop took to answer a trivial request


def bodies(load: Load, serials: "itertools.count[int]") -> list[bytes]:
    """No file has been seen before: each has its own number after its end."""
    pil.new("RGB", (load.width, load.height), "teal").save(png := io.BytesIO(), "PNG")
    usual = Prompt(*[Image(1, 1)] * load.images, "?").text()

    def body() -> bytes:
        files = (png.getvalue() + next(serials).to_bytes(4, "big") for _ in range(load.images))
        urls = ["data:image/png;base64," + base64.b64encode(file).decode() for file in files]
        sampling = {"max_new_tokens": 1}
        return json.dumps({"text": usual, "image_data": urls, "sampling_params": sampling}).encode()

    return [body() for _ in range(load.requests)]


def measure(server: Server, sent: list[bytes]) -> Cost:
    front, kind = psutil.Process(server.process.pid), {"Content-Type": "application/json"}
    before = peak = front.memory_info().rss
    hold, start = 0.0, time.perf_counter()
    with ThreadPoolExecutor(len(sent)) as threads, requests.Session() as probe:
        replies = [threads.submit(server.post, "/generate", data=b, headers=kind) for b in sent]
        while not all(reply.done() for reply in replies):
            asked = time.perf_counter()
            probe.get(server.url + "/ping").raise_for_status()
            hold = max(hold, time.perf_counter() - asked)
            peak = max(peak, front.memory_info().rss)
            time.sleep(0.01)
    for reply in replies:
        reply.result().raise_for_status()
    return Cost(time.perf_counter() - start, peak - before, hold)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit with 1 if ours is not linear")
    parser.add_argument("--no-stock", action="store_true", help="measure only our server")
    args = parser.parse_args()
    flags = ["--max-total-tokens", str(_CONTEXT), "--mm-process-config", _SIZES]
    flags += [] if torch.cuda.is_available() else ["--device", "cpu"]
    seconds, serials = {}, itertools.count()
    with tempfile.TemporaryDirectory() as directory:
        model = checkpoint.build(Path(directory))
        config = json.loads((model / "config.json").read_text())
        config["text_config"]["max_position_embeddings"] = _CONTEXT
        (model / "config.json").write_text(json.dumps(config))
        for name in ("stock", "ours")[args.no_stock :]:
            with serve(model, flags, stock=name == "stock", progress=True) as server:
                print(f"{name:5} {'requests x images':26} time, ms  peak, MB  longest hold, ms")
                for load in LOADS:
                    rounds = 5 if load in (USUAL, TENFOLD) else 1
                    cost = min(measure(server, bodies(load, serials)) for _ in range(rounds))
                    seconds[load] = cost.seconds
                    figures = f"{cost.seconds * 1e3:8.0f}  {cost.growth / 1e6:8.0f}"
                    print(f"      {load!s:26} {figures}  {cost.hold * 1e3:16.0f}", flush=True)
    growth = seconds[TENFOLD] / seconds[USUAL] / 10
    print(f"An image of 400 costs {growth:.2f}x one of 40 (limit {MOST_GROWTH}).")
    sys.exit(args.check and growth > MOST_GROWTH)


if __name__ == "__main__":
    unwind_on_signals()
    main()
