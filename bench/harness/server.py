"""Starts a real SGLang server on the loopback address, and stops what it started."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import requests

from sglang_mm_resident import _plugin, _switches

from ..errors import BenchError
from . import ports, shapes
from .ports import HOST


class ServerError(BenchError):
    pass


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen[bytes]
    log_path: Path
    seen: set[psutil.Process] = field(default_factory=set, compare=False)  # workers, once orphaned

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def post(self, route: str, body: Any = None, **options: Any) -> requests.Response:
        return requests.post(self.url + route, json=body, **{"timeout": 300, **options})

    def info(self) -> dict[str, Any]:
        response = requests.get(self.url + "/server_info", timeout=60)
        response.raise_for_status()
        return response.json()

    def counters(self) -> dict[str, Any]:
        return self.info()["mm_resident"]

    def workers(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self.process.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []


@contextlib.contextmanager
def serve(
    model: str | Path,
    flags: Sequence[str] = (),
    *,
    progress: bool = False,
    timeout: float = 1800,
    **options: Any,
) -> Iterator[Server]:
    """`launch`, and wait until the server is ready."""
    with launch(model, flags, **options) as server:
        wait_until_ready(server, timeout, progress)
        yield server


@contextlib.contextmanager
def launch(
    model: str | Path,
    flags: Sequence[str] = (),
    *,
    stock: bool = False,
    env: Mapping[str, str] | None = None,
    python: str | Path = sys.executable,
    launcher: Sequence[str] = (),
    log_path: Path | None = None,
) -> Iterator[Server]:
    """Run our launcher, or with `stock` SGLang's own, or else `launcher`, until the block ends."""
    environment = shapes.environment(flags) | dict(os.environ)
    environment.pop(_switches.PLUGIN.variable, None)  # our launcher would obey a 0
    if stock:
        environment[_switches.PLUGIN.variable] = "0"
        if _plugin.requested_device(flags) == "cpu":
            environment["SGLANG_PLATFORM"] = _plugin.CPU_PLATFORM
    # A crashed server would otherwise linger for a minute, waiting for dumps.
    for dump in ("SGLANG_PYSPY_DUMP_BEFORE_CRASH", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH"):
        environment.setdefault(dump, "0")
    environment.update(env or {})
    module = "sglang.launch_server" if stock else "sglang_mm_resident.launch_server"
    model = Path(model).resolve() if Path(model).exists() else model
    command = [str(python), *(launcher or ("-m", module)), "--model-path", str(model), *flags]
    with (
        ports.reserved() as port,
        log_path.open("wb") if log_path else tempfile.NamedTemporaryFile(suffix=".log") as log,
    ):
        command += ["--host", HOST, "--port", str(port)]
        # Its own session: Ctrl-C reaches only us, and we stop the server in order.
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        server = Server(port, process, Path(log.name))
        try:
            yield server
        finally:
            stop(server)


def wait_until_ready(server: Server, timeout: float, progress: bool = False) -> None:
    start = reported = time.monotonic()
    while "The server is fired up and ready to roll" not in (log := server.log()):
        server.seen.update(server.workers())
        now = time.monotonic()
        if server.process.poll() is not None:
            raise ServerError(
                f"the server exited with code {server.process.returncode}:\n{server.log()[-6000:]}"
            )
        if now - start > timeout:
            raise ServerError(f"the server was not ready after {timeout:.0f} s:\n{log[-6000:]}")
        if now - reported > 5:
            reported = now
            if _is_healthy(server):  # a quiet --log-level hides the ready line
                return
            if progress:
                last_line = log.strip().rpartition("\n")[2][:90] or "importing SGLang"
                print(f"  {now - start:3.0f} s  {last_line}", file=sys.stderr, flush=True)
        time.sleep(0.2)
    server.seen.update(server.workers())


def _is_healthy(server: Server) -> bool:
    try:
        return requests.get(server.url + "/health", timeout=3).ok
    except requests.RequestException:
        return False


def stop(server: Server) -> None:
    """Workers go first: a failing orphan would send SIGQUIT to init."""
    workers = server.seen.union(server.workers() if server.process.poll() is None else ())
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.suspend()  # so that none sees another die
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    server.process.kill()
    server.process.wait()
    psutil.wait_procs(workers, timeout=10)
