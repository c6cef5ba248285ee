"""One workload on one running server: load it, and check what happened."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import endpoint
from ..errors import BenchError, note
from . import generator, guards
from .presets import NATIVE, Workload
from .results import Contender, Measurement, Row
from .traffic import Traffic

WARM_UP_SEED = 0  # rounds count from 1
PROFILE_STEPS = 40
_BUSY_CLIENT = 0.8


class Died(BenchError):
    pass


def inspect(workload: Workload, server: Contender, url: str) -> dict[str, Any]:
    """The server's /server_info, once it has proved to be the right kind of server."""
    if server.peer:  # as much of it as any OpenAI-compatible server tells
        return {"model_path": endpoint.models(url)[0], "version": ""}
    info = endpoint.server_info(url)
    reads_images = endpoint.CONTROL.get(url, "/model_info").get("has_image_understanding")
    guards.check_server(workload, server, info, bool(reads_images))
    return info


def warm_up_of(workload: Workload) -> Workload:
    """One brief full batch, so that no kernel compiles while the clock runs."""
    return workload.but(
        name="warm-up",
        preset="",
        prompts=min(workload.prompts, workload.concurrency or 32 // workload.questions),
        concurrency=None,
        turns=min(workload.turns, 2),
        frames=min(workload.frames, 32),
        output_tokens=8,
        longest_output=None,
        stream=True,
        only=(),
        rate=None,
        share=None,
    )


@dataclass(frozen=True)
class Loader:
    traffic: Traffic
    timeout: float

    def warm_up(self, server: Contender, url: str, workload: Workload) -> None:
        info = inspect(workload, server, url)
        model = info["model_path"] if server.peer else None
        guards.check_requests(self._send(url, warm_up_of(workload), WARM_UP_SEED, model=model))

    def measure(
        self, server: Contender, url: str, workload: Workload, seed: int, rate: float | None
    ) -> Row:
        before = inspect(workload, server, url)
        model = before["model_path"] if server.peer else None
        self.traffic.of(workload, seed)
        if not server.peer:
            endpoint.command(url, "/flush_cache?timeout=30")
        gc.disable()  # A full collection in this process would pass for a gap between tokens.
        try:
            load = self._send(url, workload, seed, rate, model)
        finally:
            gc.enable()
        try:
            after = inspect(workload, server, url) if server.peer else endpoint.server_info(url)
        except BenchError as error:
            raise Died("the server died or stopped answering during the run") from error
        guards.check_requests(load)
        if load.client_busy > _BUSY_CLIENT:
            note(f"warning: the client was busy {load.client_busy:.0%} of the time, and may limit")
        measurement = _measurement(workload, load, after, rate)
        row = Row(seed=seed, workload=workload.name, server=server.name, measurement=measurement)
        if not server.stock and not server.peer:
            try:
                guards.check_our_code_ran(
                    workload, server, before["mm_resident"], after["mm_resident"]
                )
            except BenchError as error:
                row.fault = f"on {workload.name}, {error}"
        return row

    def profile(self, url: str, workload: Workload, delay: float, folder: Path) -> None:
        """Has the scheduler write a torch trace of a few steps, `delay` seconds into a load."""
        body = {"output_dir": str(folder.resolve()), "num_steps": PROFILE_STEPS}
        body |= {"activities": ["CPU", "GPU"], "with_stack": False, "record_shapes": False}
        self.traffic.of(workload, WARM_UP_SEED)
        endpoint.command(url, "/flush_cache?timeout=30")
        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(self._send, url, workload, WARM_UP_SEED)
            time.sleep(delay)
            endpoint.command(url, "/start_profile", body)
            guards.check_requests(load.result())
        if not any(folder.glob("*.trace.json*")):  # the load had too few steps left
            endpoint.command(url, "/stop_profile")

    def _send(
        self,
        url: str,
        workload: Workload,
        seed: int,
        rate: float | None = None,
        model: str | None = None,
    ) -> generator.Load:
        conversations = self.traffic.of(workload, seed)
        starts = generator.arrivals(len(conversations), rate, seed)
        return generator.run(url, conversations, starts, workload.concurrency, self.timeout, model)


def _measurement(
    workload: Workload, load: generator.Load, info: dict[str, Any], rate: float | None
) -> Measurement:
    figures, replies = generator.figures(load), load.replies
    if workload.shares_prefix and workload.route == NATIVE:
        figures["prefilled_over_distinct"] = generator.prefilled_over_distinct(load)
    with_media = [reply for reply in replies if reply.request.unread_tokens]
    return Measurement(
        output_throughput=figures.pop("output_throughput"),
        mean_ttft_ms=figures.pop("mean_ttft_ms", None),
        median_itl_ms=figures.pop("median_itl_ms", None),
        input_tokens=sum(reply.prompt_tokens for reply in replies),
        image_tokens=sum(reply.prompt_tokens - reply.request.text_tokens for reply in with_media),
        output_tokens=sum(reply.output_tokens for reply in replies),
        model=info["model_path"],
        sglang=info["version"],
        mm_resident=info.get("mm_resident"),
        generator=figures | ({"arrival_rate": rate} if rate else {}),
    )
