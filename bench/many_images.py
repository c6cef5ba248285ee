"""How a request's time grows with its number of images, on a tiny model, beside stock SGLang."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch

from .harness import checkpoint
from .harness.prompts import Image, Prompt
from .harness.server import Server, serve
from .harness.signals import unwind_on_signals

COUNTS = (4, 40, 120, 400)
ROUNDS = 5
# Attention is quadratic, so even a linear media path costs a little more for each image.
MOST_GROWTH = 1.5


def seconds(server: Server, count: int) -> float:
    """The best of several requests, none with an image that the server has seen."""
    times = []
    for turn in range(ROUNDS):
        first = (count * ROUNDS + turn) * max(COUNTS)
        images = (Image(56, 56, first + index) for index in range(count))
        body = Prompt(*images, "?").generate_body(1)
        start = time.perf_counter()
        server.post("/generate", body).raise_for_status()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit with 1 if ours is not linear")
    args = parser.parse_args()
    flags = ["--max-total-tokens", "8192"] if torch.cuda.is_available() else ["--device", "cpu"]
    times = {}
    with tempfile.TemporaryDirectory() as directory:
        model = checkpoint.build(Path(directory))
        for name in ("stock", "ours"):
            with serve(model, flags, stock=name == "stock", progress=True) as server:
                times[name] = {count: seconds(server, count) for count in COUNTS}
    for count in COUNTS:
        stock, ours = times["stock"][count] * 1e3, times["ours"][count] * 1e3
        print(f"{count:4} images: stock {stock:7.1f} ms, ours {ours:7.1f} ms, {ours / stock:.2f}x")
    each = [times["ours"][count] / count for count in COUNTS]
    growth = each[-1] / min(each)
    print(f"An image of {COUNTS[-1]} costs {growth:.2f}x its least (limit {MOST_GROWTH}).")
    sys.exit(args.check and growth > MOST_GROWTH)


if __name__ == "__main__":
    unwind_on_signals()
    main()
