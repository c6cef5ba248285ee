"""Streams requests to a server and times their tokens.

The figures are defined as in SGLang's load generator, which cannot tell a request's samples apart
and takes an error inside a stream for a success.
"""

import asyncio
import itertools
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np

from sglang_mm_resident._control import authorization

from ..errors import BenchError
from .traffic import Conversation, Request

_LONGEST_LINE = 2**24  # each line of /generate holds the whole text so far


class Stalled(BenchError):
    """The server may still be working, and would slow any other on its GPU."""


@dataclass
class Sample:
    """One stream of tokens. A request has `n` of them."""

    times: list[float] = field(default_factory=list)  # since the request was sent, one a token
    cached_tokens: int = 0


@dataclass
class Reply:
    request: Request
    samples: defaultdict[int, Sample] = field(default_factory=lambda: defaultdict(Sample))
    prompt_tokens: int = 0
    output_tokens: int = 0
    error: str = ""

    def take(self, chunk: dict[str, Any], now: float) -> None:
        if error := chunk.get("error"):
            self.error = str(error.get("message") if isinstance(error, dict) else error)
        elif meta := chunk.get("meta_info"):
            sample = self.samples[chunk.get("index", 0)]
            new = meta["completion_tokens"] - len(sample.times)
            sample.times += [now] * new
            sample.cached_tokens = meta["cached_tokens"]
            self.prompt_tokens, self.output_tokens = meta["prompt_tokens"], self.output_tokens + new
        else:  # The chat route counts tokens only at the end, so each piece stands for one.
            for choice in chunk["choices"]:
                if any(value for name, value in choice["delta"].items() if name != "role"):
                    self.samples[choice["index"]].times.append(now)
            if usage := chunk.get("usage"):
                self.prompt_tokens = usage["prompt_tokens"]
                self.output_tokens = usage["completion_tokens"]


@dataclass(frozen=True)
class Load:
    conversations: list[list[Reply]]
    seconds: float
    client_busy: float  # the share of that time in which this thread computed

    @property
    def replies(self) -> list[Reply]:
        return [*itertools.chain(*self.conversations)]


def arrivals(count: int, rate: float | None, seed: int) -> list[float]:
    """Seconds from the start: a Poisson process, given that it has exactly this mean rate."""
    if rate is None:
        return [0.0] * count
    return [0.0, *sorted(np.random.default_rng(seed).uniform(0, count / rate, count - 1))]


def run(
    url: str,
    conversations: Sequence[Conversation],
    starts: Sequence[float],
    concurrency: int | None,
    timeout: float,
) -> Load:
    async def everything() -> list[list[Reply]]:
        slots = asyncio.Semaphore(concurrency or len(conversations))

        async def converse(turns: Conversation, start: float) -> list[Reply]:
            await asyncio.sleep(start)
            replies: list[Reply] = []
            async with slots:
                for turn in turns:
                    replies += await asyncio.gather(*(_send(session, url, each) for each in turn))
            return replies

        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Content-Type": "application/json", **authorization()},
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=_LONGEST_LINE,
        ) as session:
            tasks = asyncio.gather(*map(converse, conversations, starts))
            return await asyncio.wait_for(tasks, timeout)

    began, computed = time.perf_counter(), time.thread_time()
    try:
        replies = asyncio.run(everything())
    except asyncio.TimeoutError as error:
        raise Stalled(f"the requests were not answered within {timeout:g} s (--timeout)") from error
    seconds = time.perf_counter() - began
    return Load(replies, seconds, (time.thread_time() - computed) / seconds)


async def _send(session: aiohttp.ClientSession, url: str, request: Request) -> Reply:
    reply, sent = Reply(request), time.perf_counter()
    try:
        async with session.post(url + request.route, data=request.payload) as response:
            if not response.ok:
                reply.error = f"HTTP {response.status}: {await response.text(errors='replace')}"
            async for line in response.content:
                if line.startswith(b"data: {"):
                    reply.take(json.loads(line[5:]), time.perf_counter() - sent)
    except (aiohttp.ClientError, ValueError, KeyError) as error:
        reply.error = f"{type(error).__name__}: {error}"
    return reply


def figures(load: Load) -> dict[str, float]:
    replies = load.replies
    streams = [sample.times for reply in replies for sample in reply.samples.values()]
    pieces = [np.unique(times, return_counts=True) for times in streams]
    waits = np.concatenate([np.diff(times) for times, _ in pieces])
    tokens = np.concatenate([counts[1:] for _, counts in pieces])
    if not waits.size:
        raise BenchError("no reply came in several pieces, so there is no gap to time")
    series: dict[str, Any] = {
        "ttft": [times[0] for times in streams],
        "e2e_latency": [times[-1] for times in streams],
        "tpot": [(times[-1] - times[0]) / (len(times) - 1) for times in streams if times[1:]],
        "itl": np.repeat(waits / tokens, tokens),  # tokens that arrive together share their wait
    }
    found = {
        "request_throughput": len(replies) / load.seconds,
        "output_throughput": sum(reply.output_tokens for reply in replies) / load.seconds,
        "longest_gap_ms": waits.max() * 1000,
        "duration": load.seconds,
        "client_busy": load.client_busy,
    }
    for name, seconds in series.items():
        ms = np.multiply(seconds, 1000)
        found |= {f"mean_{name}_ms": ms.mean(), f"std_{name}_ms": ms.std()}
        for label, percent in (("median", 50), ("p90", 90), ("p95", 95), ("p99", 99)):
            found[f"{label}_{name}_ms"] = np.percentile(ms, percent)
    return {name: float(value) for name, value in found.items()}


def prefilled_over_distinct(load: Load) -> float:
    """For requests that share their media: 1 if no token was prefilled twice."""
    prefilled = distinct = 0
    for first, *rest in load.conversations:
        distinct += first.prompt_tokens + sum(reply.request.own_tokens for reply in rest)
        for reply in (first, *rest):
            prefilled += sum(reply.prompt_tokens - s.cached_tokens for s in reply.samples.values())
        if len(first.samples) > 1:  # SGLang first prefills the prompt in a request of its own
            prefilled += first.prompt_tokens
    return prefilled / distinct
