"""One side of one round: reach a server, load it, and check what happened."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import BenchError, tail
from ..harness.server import ServerError, serve
from . import endpoint, generator, guards
from .presets import PRESETS
from .results import Measurement, Setup, Side
from .stats import METRICS


def measure(setup: Setup, dataset: Path | None, side: Side, seed: int) -> Measurement:
    with _server(setup, side) as url:
        before = inspect(setup, side, url)
        tokenizer = setup.model if setup.urls and setup.model else before["tokenizer_path"]
        with _blaming(setup, side, url):
            try:
                record = generator.run(url, tokenizer, generator.workload(setup, seed, dataset))
            except BenchError:
                _survivor_info(url)  # a death explains the generator's traceback
                raise
            after = _survivor_info(url)
            guards.check_requests(setup, record)
            if setup.expects_ours(side):
                guards.check_our_code_ran(setup, before["mm_resident"], after["mm_resident"])
            return _measurement(setup, record, after)


def inspect(setup: Setup, side: Side, url: str) -> dict[str, Any]:
    """The server's /server_info, once it has proved to be the right kind of server."""
    info, reads_images = endpoint.server_info(url), endpoint.reads_images(url)
    with _blaming(setup, side, url):
        guards.check_server(setup, side, info, reads_images)
    return info


def _survivor_info(url: str) -> dict[str, Any]:
    try:
        return endpoint.server_info(url)
    except BenchError as error:
        raise BenchError("the server died or stopped answering during the run") from error


@contextlib.contextmanager
def _blaming(setup: Setup, side: Side, url: str) -> Iterator[None]:
    try:
        yield
    except BenchError as error:
        raise BenchError(f"{setup.label(side)} ({url}): {error}") from error


@contextlib.contextmanager
def _server(setup: Setup, side: Side) -> Iterator[str]:
    if setup.urls:
        yield setup.urls[side]
        return
    assert setup.model is not None
    switches = {name: str(int(on)) for name, on in setup.switches.items()}
    stock = not setup.expects_ours(side)
    try:
        with serve(setup.model, setup.server_flags, stock=stock, env=switches) as server:
            try:
                yield server.url
            except BenchError as error:  # the log goes when the server does
                raise BenchError(f"{error}\n{_excerpt(server.log())}") from error
    except ServerError as error:
        raise BenchError(f"{setup.label(side)} did not start: {error}") from error


def _excerpt(log: str) -> str:
    """Without the lines that every request adds, which would bury the cause."""
    routine = ("Prefill batch", "Decode batch", '" 200 OK')
    lines = [line for line in log.splitlines() if not any(mark in line for mark in routine)]
    return "The server's log ends:\n" + tail("\n".join(lines))


def _measurement(setup: Setup, record: dict[str, Any], info: dict[str, Any]) -> Measurement:
    figures = {
        name: float(value)
        for name, value in record.items()
        if name.endswith(("_ms", "_throughput", "duration")) and math.isfinite(value)
    }
    for metric in METRICS:
        if figures.get(metric.field, 0) <= 0:
            raise BenchError(f"the load generator measured no {metric.field}")
    return Measurement(
        output_throughput=figures.pop("output_throughput"),
        mean_ttft_ms=figures.pop("mean_ttft_ms"),
        median_itl_ms=figures.pop("median_itl_ms"),
        input_tokens=sum(record["input_lens"]),
        image_tokens=guards.image_tokens(record) if PRESETS[setup.preset].images else 0,
        output_tokens=sum(record["output_lens"]),
        model=info["model_path"],
        sglang=info["version"],
        mm_resident=info.get("mm_resident"),
        generator=figures,
    )
