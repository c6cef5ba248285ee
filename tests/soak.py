"""Thousands of mixed requests, with repeated files, aborts, bad input and weight updates."""

import argparse
import random
import secrets
import shutil
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import requests
import torch
from tqdm import tqdm

from bench.errors import unwind_on_signals
from bench.harness import checkpoint
from bench.harness.files import Logo, PhoneClip, PhonePhoto
from bench.harness.judge import FP32_TOLERANCE, Judge, generated
from bench.harness.prompts import Image, Prompt, Video
from bench.harness.server import Server, serve
from tests.server import differences

FLAGS = [
    *("--device", "cpu", "--chunked-prefill-size", "128"),
    *("--max-running-requests", "12", "--context-length", "1024"),
    *("--mm-preprocess-cache-size-mb", "2"),
]
FAMILIES = {
    "qwen2.5-vl": ["--cuda-graph-max-bs-prefill", "48"],
    "qwen3.5": [
        *("--page-size", "64", "--mamba-track-interval", "64", "--max-mamba-cache-size", "200"),
        *("--cuda-graph-max-bs-prefill", "80"),
    ],
}
ENV = {
    "SGLANG_MM_RESIDENT_ATTENTION": "1",
    "SGLANG_MM_RESIDENT_MIXED": "1",
    "SGLANG_MM_RESIDENT_RUNS": "1",
    "SGLANG_MM_RESIDENT_RUN_STEPS": "3",  # or most replies would end before a retraction
    "SGLANG_TEST_RETRACT": "1",
    "SGLANG_TEST_RETRACT_INTERVAL": "7",
    "OMP_NUM_THREADS": "1",
    "SGLANG_MM_RESIDENT_STORE_MB": "1",
    # Or the holes that large buffers leave in glibc's heap would hide a leak.
    "MALLOC_MMAP_THRESHOLD_": "16384",
}
WAVES = 4
# Weights are updated once in this many requests, while the others are in flight.
UPDATE_EVERY = 50
# The most that each may grow over the second half.
MAX_GROWTH = {"scheduler MB": 8, "front MB": 8, "shared memory MB": 1, "open files": 8}
# Each kind of bad input, and words of which the error must hold one.
BAD_INPUT = {
    "corrupt image": ("image",),
    "corrupt clip": ("video",),
    "too long": ("context length", "too long", "maximum allowed length"),
    "missing image": ("image", "placeholder"),
}


@dataclass
class Job:
    kind: str
    prompt: Prompt
    body: dict[str, Any]


def make_job(draw: random.Random, logprobs: bool) -> Job:
    (kind,) = draw.choices(("good", "aborted", *BAD_INPUT), (83, 6, 3, 2, 3, 3))
    parts: list[str | Image | Video] = [f"{draw.random()} " * draw.randint(1, 3)]
    for _ in range(2 if kind in BAD_INPUT else draw.choice((0, 1, 1, 2))):
        # Half of the images are among twenty favourites.
        seed = draw.randrange(20 if draw.random() < 0.5 else 2**31)
        own = random.Random(seed)
        file = own.choice((Image, PhonePhoto, Logo))
        width, height = own.choices(range(80, 260), k=2)
        parts += [file(width, height, seed), "and" * draw.randint(0, 4)]
    if kind == "corrupt clip" or draw.random() < 0.05:
        parts.append(PhoneClip(96, 64, seed=draw.randrange(2 if draw.random() < 0.5 else 2**31)))
    prompt = Prompt(*parts, "x" * 1100 * (kind == "too long"))
    body = prompt.generate_body(300 if kind == "aborted" else draw.randint(1, 16))
    body["return_logprob"] = logprobs
    if kind == "corrupt image":
        body["image_data"][1] = body["image_data"][1][:-200]
    elif kind == "corrupt clip":
        body["video_data"][0] = body["video_data"][0][:-1200]
    elif kind == "missing image":
        body["image_data"].pop()
    return Job(kind, prompt, body)


class Traffic:
    """Sends the jobs, and now and then aborts them all to swap between two sets of weights."""

    def __init__(self, server: Server, admin_key: str, paths: tuple[Path, Path]) -> None:
        self._server, self._paths = server, paths
        self._admin = {"Authorization": f"Bearer {admin_key}"}
        self._updating = threading.Lock()
        self.updates: list[requests.Response] = []
        self.interrupted: list[Job] = []

    def send(self, number: int, job: Job) -> requests.Response:
        if number % UPDATE_EVERY == UPDATE_EVERY // 2:
            self._update()
        if job.kind == "aborted":
            with self._server.post("/generate", job.body | {"stream": True}, stream=True) as reply:
                next(reply.iter_lines(), None)
            return reply
        while True:
            done = len(self.updates)
            reply = self._server.post("/generate", job.body)
            overlapped = self._updating.locked() or len(self.updates) > done
            if not (overlapped and _was_aborted(reply)):
                return reply
            self.interrupted.append(job)

    def _update(self) -> None:
        with self._updating:
            version = len(self.updates) + 1
            body = {
                "model_path": str(self._paths[version % 2]),
                "weight_version": str(version),
                "abort_all_requests": True,
            }
            route = "/update_weights_from_disk"
            self.updates.append(self._server.post(route, body, headers=self._admin))


def _was_aborted(reply: requests.Response) -> bool:
    if not reply.ok:
        return "abort" in reply.text.lower()
    return reply.json()["meta_info"]["finish_reason"]["type"] == "abort"


def _megabytes(process: psutil.Process) -> float:
    """Without mapped libraries, whose share depends on what else runs."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 2**20


def _open_files(process: psutil.Process) -> int:
    """Without the connections that clients hold open."""
    return process.num_fds() - len(process.net_connections("tcp"))


def usage(server: Server) -> dict[str, float]:
    front = psutil.Process(server.process.pid)
    (scheduler,) = (w for w in server.workers() if "scheduler" in " ".join(w.cmdline()))
    shared = shutil.disk_usage("/dev/shm").used
    return {
        "scheduler MB": _megabytes(scheduler),
        "front MB": _megabytes(front),
        "shared memory MB": shared / 2**20,
        "open files": sum(map(_open_files, (front, *server.workers()))),
    }


def with_another_tower(model: str | Path, directory: Path) -> Judge:
    """Save `model` with other vision weights in `directory`, and return their judge."""
    judge, noise = Judge(model), torch.Generator().manual_seed(0)
    for weight in judge.model.model.visual.parameters():
        weight.data.mul_(1 + 0.3 * torch.randn(weight.shape, generator=noise))
    judge.model.save_pretrained(directory)
    return judge


def soak(model: Path, family_flags: list[str], count: int, seed: int) -> list[str]:
    """Return what went wrong. Transformers judges every reply."""
    draw = random.Random(seed)
    jobs = [make_job(draw, logprobs=draw.random() < 0.8) for _ in range(count)]
    for number in range(20, count, 8):  # these read what an earlier one left in the prefix cache
        jobs[number] = jobs[number - draw.randint(1, 20)]
    paths = model, model / "other"
    judges = Judge(model), with_another_tower(*paths)
    replies: list[requests.Response] = []
    used, key = [], secrets.token_hex()
    flags = [*FLAGS, *family_flags, "--admin-api-key", key, "--weight-version", "0"]
    with serve(model, flags, env=ENV, progress=True) as server, ThreadPoolExecutor(16) as clients:
        traffic = Traffic(server, key, paths)
        for wave in tqdm(range(WAVES), desc="sending", disable=None):
            share = range(wave * count // WAVES, (wave + 1) * count // WAVES)
            replies += clients.map(lambda number: traffic.send(number, jobs[number]), share)
            used.append(usage(server))
        counters = server.counters()  # raises if the server has died

    faults = [f"weight update: {update.text[:200]}" for update in traffic.updates if not update.ok]
    worst, retractions = 0.0, 0
    judging = tqdm(jobs, desc="judging", disable=None)
    for job, response in zip(judging, replies, strict=True):
        if job.kind in BAD_INPUT:
            named = any(word in response.text.lower() for word in BAD_INPUT[job.kind])
            if response.status_code != 400 or not named:
                faults.append(f"{job.kind}: HTTP {response.status_code} {response.text[:200]}")
        elif not response.ok:
            faults.append(f"{job.prompt}: HTTP {response.status_code} {response.text[:200]}")
        elif job.kind == "good":
            judge = judges[int(response.json()["meta_info"]["weight_version"]) % 2]
            found = judge.verdict([judge.encode(job.prompt)], *generated(response.json()))
            worst = max(worst, found.logprob_error)
            retractions += response.json()["meta_info"]["num_retractions"]
            # Among this many tokens a near tie may go either way, so only log-probs decide.
            if not found.logprob_error <= FP32_TOLERANCE:
                faults.append(f"{job.prompt}: {found}")

    for name, most in MAX_GROWTH.items():
        print(f"{name} after each wave:", ", ".join(f"{wave[name]:.1f}" for wave in used))
        if (growth := used[-1][name] - used[WAVES // 2 - 1][name]) > most:
            faults.append(f"{name} grew by {growth:.1f}")
    if not all(counters["media"].get(name) for name in ("store_hits", "store_evictions")):
        faults.append(f"the store had no hit or no eviction: {counters['media']}")
    if counters["stock_steps_by_mode"]:
        faults.append(f"steps were left to stock code: {counters['stock_steps_by_mode']}")
    if not retractions or not counters["steps_by_mode"].get("mixed"):
        faults.append("no retraction or no mixed chunk occurred: send more requests")
    if counters["runs"]["steps"] <= counters["runs"]["visits"]:
        faults.append("no visit took several steps")
    if not traffic.interrupted:
        faults.append("no weight update met a request in flight: send more requests")
    print(f"weight updates: {len(traffic.updates)}, sent again: {len(traffic.interrupted)}")
    print("requests:", dict(Counter(job.kind for job in jobs)))
    print(f"steps: {counters['steps_by_mode']}, retractions: {retractions}")
    print("media:", counters["media"])
    print(f"worst log-prob error: {worst:.1e} (limit {FP32_TOLERANCE})")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument(
        "--pairs", type=int, default=150, help="of request fields, compared with an unmixed server"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    faults = []
    for family in args.family:
        print(f"{family}:")
        with tempfile.TemporaryDirectory() as directory:
            model, flags = checkpoint.build(Path(directory), family), FAMILIES[family]
            found = soak(model, flags, args.requests, args.seed)
            if bodies := differences.draw(args.pairs, args.seed):
                found += differences.compare(model, flags, bodies, stock=False, env={}).faults
        for fault, times in Counter(found).most_common(20):
            print(f"FAULT ({times}x) {fault}")
        faults += found
    print(f"faults: {len(faults)}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    unwind_on_signals()
    main()
