"""How one request uses threads that all share: a few at a time, and none once it has ended."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_WATCH_SECONDS = 0.2


def in_thread(threads: Executor, work: Callable[..., Result], *args: Any) -> asyncio.Future[Result]:
    """In the caller's context, which is where SGLang counts a request's bytes."""
    return asyncio.wrap_future(threads.submit(contextvars.copy_context().run, work, *args))


async def each(
    work: Callable[[Item], Awaitable[None]],
    items: Sequence[Item],
    width: int,
    watch: Callable[[], Awaitable[None]],
) -> None:
    """`width` items at a time. An error, from `work` or the periodic `watch`, cancels the rest."""
    remaining = iter(items)

    async def worker() -> None:
        for item in remaining:
            await work(item)

    workers = [asyncio.create_task(worker()) for _ in items[:width]]
    running = set(workers)
    try:
        while running:
            done, running = await asyncio.wait(
                running, timeout=_WATCH_SECONDS, return_when=asyncio.FIRST_EXCEPTION
            )
            for task in done:
                task.result()
            if running:
                await watch()
    finally:
        for task in workers:
            task.cancel()
