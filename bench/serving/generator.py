"""Sends requests to a server and times their tokens.

The figures are defined as in SGLang's load generator, which cannot tell a request's samples apart
and takes an error inside a stream for a success.
"""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
import numpy as np
import uvloop

from sglang_mm_resident._control import authorization

from ..errors import BenchError
from . import utilisation
from .traffic import Conversation, Request


class Stalled(BenchError):
    """The server may still be working, and would slow any other on its GPU."""


@dataclass
class Sample:
    """One stream of tokens. A request has `n` of them."""

    times: list[float] = field(default_factory=list)  # since the request was sent, one a token
    cached_tokens: int = 0
    ended: float = 0  # its last tokens may have no text, and so no chunk

    def reach(self, count: int, now: float) -> None:
        self.times += [now] * (count - len(self.times))
        self.ended = now


@dataclass
class Reply:
    request: Request
    samples: defaultdict[int, Sample] = field(default_factory=lambda: defaultdict(Sample))
    prompt_tokens: int = 0
    output_tokens: int = 0
    has_logprobs: bool = False
    opening: str = ""  # the first character that is no space
    error: str = ""

    def take(self, chunk: dict[str, Any], now: float) -> None:
        """A chunk of either route's stream, or a whole chat reply."""
        if error := chunk.get("error"):
            self.error = str(error.get("message") if isinstance(error, dict) else error)
        elif meta := chunk.get("meta_info"):
            sample = self.samples[chunk.get("index", 0)]
            self.output_tokens += meta["completion_tokens"] - len(sample.times)
            self.prompt_tokens, sample.cached_tokens = meta["prompt_tokens"], meta["cached_tokens"]
            sample.reach(meta["completion_tokens"], now)
        else:
            usage = chunk.get("usage")
            for choice in chunk["choices"]:
                self._take_choice(choice, usage, now)
            if usage and all(choice.get("finish_reason") for choice in chunk["choices"]):
                self.prompt_tokens = usage["prompt_tokens"]
                self.output_tokens = usage["completion_tokens"]

    def _take_choice(self, choice: dict[str, Any], usage: Any, now: float) -> None:
        sample, piece = self.samples[choice["index"]], choice.get("message") or choice["delta"]
        if usage:
            count = usage["completion_tokens"]
        else:  # A server that counts only at the end: each piece stands for one token.
            count = len(sample.times) + any(piece[name] for name in piece if name != "role")
        finish = choice.get("finish_reason")
        sample.reach(max(count, bool(finish)), now)
        if finish == "abort":
            self.error = "the server aborted it"
        self.has_logprobs = self.has_logprobs or bool(choice.get("logprobs"))
        self.opening = self.opening or (piece.get("content") or "").lstrip()[:1]


@dataclass(frozen=True)
class Load:
    conversations: list[list[Reply]]
    seconds: float
    client_busy: float  # the share of that time in which this thread computed
    gpu: dict[str, float] = field(default_factory=dict)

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
    model: str | None = None,
) -> Load:
    """`model` is for the requests that name none."""
    requests = (each for turns in conversations for turn in turns for each in turn)
    payloads = {id(each): _payload(each, model) for each in requests}  # before the clock runs

    async def everything() -> list[list[Reply]]:
        slots = asyncio.Semaphore(concurrency or len(conversations))

        async def converse(turns: Conversation, start: float) -> list[Reply]:
            await asyncio.sleep(start)
            replies: list[Reply] = []
            async with slots:
                for turn in turns:
                    sending = (_send(session, url, each, payloads[id(each)]) for each in turn)
                    replies += await asyncio.gather(*sending)
            return replies

        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Content-Type": "application/json", **authorization()},
            timeout=aiohttp.ClientTimeout(),
        ) as session:
            tasks = asyncio.gather(*map(converse, conversations, starts))
            return await asyncio.wait_for(tasks, timeout)

    with utilisation.watch(url) as gpu:
        began, computed = time.perf_counter(), time.thread_time()
        try:
            replies = uvloop.run(everything())
        except asyncio.TimeoutError as error:
            fault = f"the requests were not answered within {timeout:g} s (--timeout)"
            raise Stalled(fault) from error
        seconds = time.perf_counter() - began
        return Load(replies, seconds, (time.thread_time() - computed) / seconds, gpu)


def _payload(request: Request, model: str | None) -> bytes:
    try:
        return msgspec.json.encode({"model": model, **request.body} if model else request.body)
    except UnicodeEncodeError as error:
        raise BenchError(f"{request.origin}: it cannot be sent as JSON: {error}") from error


async def _send(session: aiohttp.ClientSession, url: str, request: Request, data: bytes) -> Reply:
    reply, sent = Reply(request), time.perf_counter()
    try:
        async with session.post(url + request.route, data=data) as response:
            if not response.ok:
                reply.error = f"HTTP {response.status}: {await response.text(errors='replace')}"
            elif request.body.get("stream"):
                rest = b""
                while (received := await response.content.readany()) or rest:
                    now = time.perf_counter() - sent
                    *lines, rest = (rest + (received or b"\n")).split(b"\n")
                    for line in lines:
                        if line.startswith((b"data: {", b"data:{")):
                            reply.take(msgspec.json.decode(line[5:]), now)
            else:
                whole = await response.read()
                reply.take(msgspec.json.decode(whole), time.perf_counter() - sent)
    except (aiohttp.ClientError, ValueError, KeyError, TypeError, AttributeError) as error:
        reply.error = f"{type(error).__name__}: {error}"
    return reply


def figures(load: Load) -> dict[str, float]:
    replies = load.replies
    samples = [sample for reply in replies for sample in reply.samples.values()]
    series: dict[str, Any] = {"e2e_latency": [sample.ended for sample in samples]}
    found = {
        "request_throughput": len(replies) / load.seconds,
        "output_throughput": sum(reply.output_tokens for reply in replies) / load.seconds,
        "duration": load.seconds,
        "client_busy": load.client_busy,
        **load.gpu,
    }
    if replies[0].request.body.get("stream"):
        streams = [sample.times for sample in samples]
        series["ttft"] = [times[0] for times in streams]
        chunks = [np.unique(times, return_counts=True) for times in streams]
        gaps = np.concatenate([np.diff(times) for times, _ in chunks])
        tokens = np.concatenate([counts[1:] for _, counts in chunks])
        if gaps.size:  # a short reply may come in one chunk
            found["longest_gap_ms"] = gaps.max() * 1000
            series["gap"] = gaps
            series["itl"] = np.repeat(gaps / tokens, tokens)  # a chunk's tokens share its gap
            series["tpot"] = [(t[-1] - t[0]) / (len(t) - 1) for t in streams if len(t) > 1]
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
