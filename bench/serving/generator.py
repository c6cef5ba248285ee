"""Sends requests, and sums up their times, with the functions of SGLang's load generator."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib
import itertools
import math
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..errors import BenchError
from .traffic import Conversation, Request

# SGLang 0.5.23 reads these from a global. They are the defaults of 1.0.1.
_OPTIONS = Namespace(
    temperature=0.0,
    top_p=1.0,
    disable_ignore_eos=False,
    disable_stream=False,
    return_logprob=False,
    return_routed_experts=False,
    logprob_start_len=-1,
    top_logprobs_num=0,
    token_ids_logprob=None,
)


class Stalled(BenchError):
    """The server may still be working, and would slow any other on its GPU."""


@dataclass(frozen=True)
class Load:
    requests: list[Request]
    replies: list[Any]  # SGLang's RequestFuncOutput, one a request
    seconds: float
    client_busy: float  # the share of that time in which this thread computed


@functools.cache
def sglang_part(name: str) -> Any:
    """1.0.1 splits the generator into "requests" and "metrics"; 0.5.23 has one module."""
    if find_spec("sglang") is None:
        raise BenchError("SGLang is not installed")
    with contextlib.redirect_stdout(sys.stderr):
        if find_spec(split := f"sglang.benchmark.traffic_{name}"):
            return importlib.import_module(split)
        whole = importlib.import_module("sglang.benchmark.serving")
    whole.set_global_args(_OPTIONS)
    return whole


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
    sglang = sglang_part("requests")

    async def send(request: Request) -> Any:
        # The native route reports the prompt's length as the model saw it, and times every token.
        route, function = "/generate", sglang.async_request_sglang_generate
        if not isinstance(request.prompt, str):
            route, function = "/v1/chat/completions", sglang.async_request_openai_chat_completions
        return await function(
            sglang.RequestFuncInput(
                prompt=request.prompt,
                api_url=url + route,
                prompt_len=0,
                output_len=request.output_tokens,
                model="default",
                lora_name=None,
                image_data=None,
                extra_request_body=request.body,
            )
        )

    async def converse(turns: Conversation, start: float, slots: asyncio.Semaphore) -> list[Any]:
        await asyncio.sleep(start)
        async with slots:
            return [await send(request) for request in turns]

    async def everything() -> list[list[Any]]:
        slots = asyncio.Semaphore(concurrency or len(conversations))
        tasks = (converse(*each, slots) for each in zip(conversations, starts, strict=True))
        return await asyncio.wait_for(asyncio.gather(*tasks), timeout)

    began, computed = time.perf_counter(), time.thread_time()
    try:
        replies = asyncio.run(everything())
    except asyncio.TimeoutError as error:
        raise Stalled(f"the requests were not answered within {timeout:g} s (--timeout)") from error
    seconds = time.perf_counter() - began
    busy = (time.thread_time() - computed) / seconds
    return Load([*itertools.chain(*conversations)], [*itertools.chain(*replies)], seconds, busy)


def figures(load: Load, tokenizer: Any) -> dict[str, float]:
    calculate = sglang_part("metrics").calculate_metrics
    metrics, _ = calculate(None, load.replies, load.seconds, tokenizer, "sglang")
    found = {
        name: float(value)
        for name, value in dataclasses.asdict(metrics).items()
        if name.endswith("_ms") or name in ("request_throughput", "output_throughput")
        if value is not None and math.isfinite(value)
    }
    longest = max(longest_gap(reply.itl) for reply in load.replies) * 1000
    ours = {"longest_gap_ms": longest, "duration": load.seconds, "client_busy": load.client_busy}
    return found | ours


def longest_gap(gaps: Sequence[float]) -> float:
    """SGLang shares a wait equally among tokens that arrive together. A reader waits it all."""
    return max((sum(shares) for _, shares in itertools.groupby(gaps)), default=0.0)
