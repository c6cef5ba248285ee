"""Time and peak memory of decoding, at a usual size and ten times that, beside SGLang's way.

Each side opens the file and gives the same frames at the same final size. Linux only.
"""

import argparse
import ctypes
import functools
import io
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image, ImageOps
from tabulate import tabulate
from torchvision.transforms.v2 import functional as vision

from sglang_mm_resident._vision.clips import open_clip
from sglang_mm_resident._vision.images import open_image

from .errors import BenchError
from .harness.ffmpeg import library_env
from .harness.files import mp4, scene
from .targets import Target

FINAL = [252, 448]
FPS, FRAMES = 30, 24
# A usual size, and ten times that.
SECONDS = (12, 120)
IMAGES = ((2000, 1500), (6324, 4744))
# What two runs of the same code may differ by.
NOISE = 1.05


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def resize(frames: np.ndarray) -> np.ndarray:
    planes = torch.from_numpy(frames).permute(0, 3, 1, 2)
    small = vision.resize(planes, FINAL, vision.InterpolationMode.BICUBIC, antialias=True)
    return small.permute(0, 2, 3, 1).numpy()


def our_image(data: bytes) -> np.ndarray:
    return open_image(data).decode(resize)


def pillows_image(data: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(data))
    ImageOps.exif_transpose(image, in_place=True)
    pixels = np.frombuffer(bytearray(image.tobytes()), np.uint8)
    return resize(pixels.reshape(1, image.height, image.width, 3))


def _sample(total: int) -> list[int]:
    return np.linspace(0, total - 1, FRAMES, dtype=int).tolist()


def our_clip(data: bytes) -> np.ndarray:
    clip = open_clip(data)
    return clip.decode(_sample(len(clip.times)), resize, threading.Event())


def sglangs_clip(data: bytes) -> np.ndarray:
    """With one of its decoders on each core, up to as many as we use."""
    from sglang.srt.utils.video_decoder import VideoDecoderWrapper

    def take(indices: np.ndarray) -> np.ndarray:
        with VideoDecoderWrapper(data) as decoder:
            return resize(decoder.get_frames_at(indices.tolist()))

    with VideoDecoderWrapper(data) as decoder:
        shares = np.array_split(_sample(len(decoder)), min(len(os.sched_getaffinity(0)), 8))
    with ThreadPoolExecutor(len(shares)) as threads:
        return np.concatenate(list(threads.map(take, shares)))


def clip_of(seconds: int) -> bytes:
    """A pan at 720p. Encoding is slow, so its first three seconds repeat."""
    source: Any
    with av.open(io.BytesIO(_pan()), "r") as source:
        packets = [(bytes(p), p.pts, p.dts, p.is_keyframe) for p in source.demux() if p.size]
        template = source.streams.video[0]
        with av.open(file := io.BytesIO(), "w", format="mp4") as output:
            stream = output.add_stream_from_template(template)
            for start in range(0, seconds, 3):
                shift = int(start / template.time_base)
                for payload, pts, dts, key in packets:
                    packet = av.Packet(payload)
                    packet.pts, packet.dts, packet.is_keyframe = pts + shift, dts + shift, key
                    packet.stream, packet.time_base = stream, template.time_base
                    output.mux(packet)
    return file.getvalue()


@functools.cache
def _pan() -> bytes:
    still = np.asarray(scene(1280, 720, 0))
    return mp4((np.roll(still, 2 * step, 1) for step in range(3 * FPS)), FPS)


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _cost(decode: Callable[[bytes], np.ndarray], data: bytes) -> Cost:
    ctypes.CDLL(None).malloc_trim(0)  # or memory that an earlier run freed would be used unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start, cpu_start = _megabytes("VmRSS"), time.perf_counter(), time.process_time()
    decode(data)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    return Cost(seconds, cpu_seconds, _megabytes("VmHWM") - before)


def _summary(costs: tuple[Cost, ...]) -> Cost:
    """The least time, and the most memory."""
    seconds, cpu_seconds, megabytes = zip(*map(astuple, costs), strict=True)
    return Cost(min(seconds), min(cpu_seconds), max(megabytes))


@dataclass(frozen=True)
class Row:
    name: str
    ours: Cost
    peer: Cost
    stated_megabytes: float


def _rows(rounds: int) -> Iterator[Row]:
    def compare(name: str, data: bytes, clip: bool) -> Row:
        sides = (our_clip, sglangs_clip) if clip else (our_image, pillows_image)
        ours, theirs = (side(data) for side in sides)
        if not np.array_equal(ours, theirs):
            raise BenchError(f"{name}: our pixels differ from the peer's.")
        costs = [[_cost(side, data) for side in sides] for _ in range(rounds)]
        best = map(_summary, zip(*costs, strict=True))
        stated = (open_clip(data) if clip else open_image(data)).peak_bytes + ours.nbytes
        return Row(name, next(best), next(best), stated / 2**20)

    for width, height in IMAGES:
        for kind in ("JPEG", "PNG"):
            scene(width, height, 0).save(file := io.BytesIO(), kind, compress_level=1)
            yield compare(f"{kind}, {width * height / 1e6:.0f} MP", file.getvalue(), clip=False)
    for seconds in SECONDS:
        yield compare(f"720p H.264, {seconds} s", clip_of(seconds), clip=True)


def measure(rounds: int) -> list[Row]:
    return list(_rows(rounds))


def targets(rows: list[Row]) -> Iterator[Target]:
    for row in rows:
        ratio = row.ours.cpu_seconds / row.peer.cpu_seconds
        yield Target(f"{row.name}, CPU time over the peer's", ratio, NOISE)
        yield Target(f"{row.name}, peak MB", row.ours.megabytes, row.stated_megabytes)
    short, long = (row.ours.megabytes for row in rows[-2:])
    yield Target("Peak memory, of the long clip over the short", long / short, 1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the best of this many counts")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        # Only a new process reads these. In a virtual machine, a huge page's cost varies 30-fold.
        os.environ.update(library_env(Path(directory)), OMP_NUM_THREADS="1")
        os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows = process.submit(measure, args.rounds).result()
    table = [
        [row.name, side, cost.seconds * 1e3, cost.cpu_seconds * 1e3, cost.megabytes]
        for row in rows
        for side, cost in (("ours", row.ours), ("peer", row.peer))
    ]
    print(tabulate(table, ["File", "", "ms", "CPU ms", "Peak MB"], floatfmt=".0f"))
    print(*(found := list(targets(rows))), sep="\n")
    sys.exit(args.check and not all(target.met for target in found))


if __name__ == "__main__":
    main()
