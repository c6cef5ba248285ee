"""Thousands of mixed requests, with aborts, retraction and bad input, judged by Transformers."""

import argparse
import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests
from tqdm import tqdm

from .harness import checkpoint
from .harness.judge import FP32_TOLERANCE, Judge, generated
from .harness.prompts import Image, Prompt
from .harness.server import Server, serve
from .harness.signals import unwind_on_signals

FLAGS = [
    *("--device", "cpu", "--chunked-prefill-size", "64", "--enable-mixed-chunk"),
    *("--max-running-requests", "12", "--context-length", "512"),
]
ENV = {
    "SGLANG_TEST_RETRACT": "1",
    "SGLANG_TEST_RETRACT_INTERVAL": "7",
    "OMP_NUM_THREADS": "1",
    # Two things would hide a leak, as they grow stock's scheduler too: its 100 MB cache of image
    # embeddings, and the holes that pixel buffers leave in glibc's heap (85 MB before they settle).
    "SGLANG_VLM_CACHE_SIZE_MB": "1",
    "MALLOC_MMAP_THRESHOLD_": "16384",
}
MAX_GROWTH_MB = 8
# Each kind of bad input, and words of which the error must hold one.
BAD_INPUT = {
    "corrupt image": ("image",),
    "too long": ("context length", "too long", "maximum allowed length"),
    "missing image": ("image", "placeholder"),
}


@dataclass
class Job:
    kind: str
    prompt: Prompt
    body: dict[str, Any]


def make_job(draw: random.Random, logprobs: bool) -> Job:
    (kind,) = draw.choices(("good", "aborted", *BAD_INPUT), (85, 6, 3, 3, 3))
    parts: list[str | Image] = [f"{draw.random()} " * draw.randint(1, 3)]
    for _ in range(2 if kind in BAD_INPUT else draw.choice((0, 1, 1, 2))):
        size = (28 * draw.randint(2, 6) for _ in "wh")
        parts += [Image(next(size), next(size), draw.randrange(2**31)), "and" * draw.randint(0, 4)]
    prompt = Prompt(*parts, "x" * 600 * (kind == "too long"))
    body = prompt.generate_body(300 if kind == "aborted" else draw.randint(1, 16))
    body["return_logprob"] = logprobs
    if kind == "corrupt image":
        body["image_data"][1] = body["image_data"][1][:202]
    elif kind == "missing image":
        body["image_data"].pop()
    return Job(kind, prompt, body)


def send(server: Server, job: Job) -> requests.Response:
    if job.kind != "aborted":
        return server.post("/generate", job.body)
    with server.post("/generate", job.body | {"stream": True}, stream=True) as response:
        next(response.iter_lines())
    return response


def scheduler_megabytes(server: Server) -> float:
    """All our state lives in the scheduler process."""
    (scheduler,) = (w for w in server.workers() if "scheduler" in " ".join(w.cmdline()))
    return scheduler.memory_full_info().uss / 2**20


def soak(model: Path, count: int, seed: int) -> list[str]:
    """Return what went wrong."""
    draw = random.Random(seed)
    # SGLang mixes no chunk while any request wants log-probs, so one block in three wants none.
    jobs = [make_job(draw, logprobs=i // 50 % 3 != 1) for i in range(count)]
    responses, memory = [], []
    with serve(model, FLAGS, env=ENV, progress=True) as server, ThreadPoolExecutor(16) as clients:
        with tqdm(total=count, desc="sending", disable=None) as bar:
            for half in (jobs[: count // 2], jobs[count // 2 :]):
                for response in clients.map(lambda job: send(server, job), half):
                    responses.append(response)
                    bar.update()
                memory.append(scheduler_megabytes(server))
        counters = server.counters()  # raises if the server has died

    judge, faults, worst, retractions = Judge(model), [], 0.0, 0
    for job, response in zip(tqdm(jobs, desc="judging", disable=None), responses, strict=True):
        if job.kind in BAD_INPUT:
            named = any(word in response.text.lower() for word in BAD_INPUT[job.kind])
            if response.status_code != 400 or not named:
                faults.append(f"{job.kind}: HTTP {response.status_code} {response.text[:200]}")
        elif not response.ok:
            faults.append(f"{job.prompt}: HTTP {response.status_code} {response.text[:200]}")
        elif job.kind == "good":
            found = judge.verdict([judge.encode(job.prompt)], *generated(response.json()))
            worst = max(worst, found.logprob_error)
            retractions += response.json()["meta_info"]["num_retractions"]
            # Among this many tokens a near tie may go either way, so only log-probs decide.
            if not found.logprob_error <= FP32_TOLERANCE:
                faults.append(f"{job.prompt}: {found}")

    growth = memory[1] - memory[0]
    if growth > MAX_GROWTH_MB:
        faults.append(f"the scheduler grew by {growth:.1f} MB")
    if counters["stock_steps_by_mode"]:
        faults.append(f"steps were left to stock code: {counters['stock_steps_by_mode']}")
    if not retractions or not counters["steps_by_mode"].get("mixed"):
        faults.append("no retraction or no mixed chunk occurred: send more requests")
    print("requests:", dict(Counter(job.kind for job in jobs)))
    print(f"steps: {counters['steps_by_mode']}, retractions: {retractions}")
    print(f"scheduler memory: {memory[0]:.1f} MB half way, {memory[1]:.1f} MB at the end")
    for fault, times in Counter(faults).most_common(20):
        print(f"FAULT ({times}x) {fault}")
    print(f"worst log-prob error: {worst:.1e} (limit {FP32_TOLERANCE}), faults: {len(faults)}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--check", action="store_true", help="accepted; a fault always exits 1")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(bool(soak(checkpoint.build(Path(directory)), args.requests, args.seed)))


if __name__ == "__main__":
    unwind_on_signals()
    main()
