"""The servers of a comparison: already running, started for each measurement, or all kept up."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from ..errors import BenchError, note, tail
from ..harness import server as harness
from . import generator
from .measure import Died, Loader, warm_up_of
from .presets import Workload
from .results import Contender, Setup


class Fleet(contextlib.ExitStack):
    def __init__(self, setup: Setup, logs: Path, timeout: float, warm_up: bool) -> None:
        super().__init__()
        self._setup, self._logs, self._timeout = setup, logs, timeout
        self._flags, self._warms_up = setup.server_flags, warm_up
        self._kept: dict[str, harness.Server] = {}
        self._lost: dict[str, str] = {}
        self._warm: set[tuple[str, Workload]] = set()

    def launch_all(self, profiled: bool) -> None:
        """Returns at once, so that the caller can work while they start."""
        if profiled:  # SGLang 1.0.1 profiles only for an administrator. All get a key, to be alike.
            key = secrets.token_hex()
            self._flags = [*self._flags, "--admin-api-key", key]
            self.enter_context(mock.patch.dict(os.environ, OPENAI_API_KEY=key))
        stacks = [contextlib.ExitStack() for _ in self._setup.servers]
        pool = self.enter_context(ThreadPoolExecutor(len(stacks)))  # Each takes seconds to stop.
        self.callback(lambda: list(pool.map(contextlib.ExitStack.close, stacks)))
        for server, stack in zip(self._setup.servers, stacks, strict=True):
            self._kept[server.name] = stack.enter_context(self._launch(server))

    def await_all(self, loader: Loader) -> None:
        """Warms each up as soon as it is ready. One that fails is stopped."""
        pool = ThreadPoolExecutor(len(self._setup.servers))
        try:
            list(pool.map(lambda server: self._await(server, loader), self._setup.servers))
        finally:
            pool.shutdown(wait=False)  # After Ctrl-C, the threads end when their servers do.

    @contextlib.contextmanager
    def ready(self, server: Contender, workload: Workload, loader: Loader) -> Iterator[str]:
        """The URL of the server, warmed up for this workload."""
        if server.name in self._lost:
            raise BenchError(self._lost[server.name])
        with contextlib.ExitStack() as stack:
            process = self._kept.get(server.name)
            if not process and not server.url:
                process = stack.enter_context(self._launch(server))
                self._warm.clear()
                self._wait(process)
            url = process.url if process else str(server.url)
            try:
                self._warm_up(server, url, [workload], loader)
                yield url
            except BenchError as error:
                fault = f"on {workload.name}, {error}"
                raise BenchError(self._explain(server, process, fault, error)) from error

    def _launch(self, server: Contender) -> contextlib.AbstractContextManager[harness.Server]:
        assert self._setup.model is not None
        self._logs.mkdir(exist_ok=True)
        flags, log = self._flags + server.flags, self._logs / f"{server.name}.log"
        return harness.launch(
            self._setup.model, flags, stock=server.stock, env=server.env, log_path=log
        )

    def _wait(self, process: harness.Server) -> None:
        try:
            harness.wait_until_ready(process, self._timeout)
        except harness.ServerError as error:
            cause = str(error).partition(":\n")[0]
            raise Died(f"it did not start: {cause}\n{_excerpt(process)}") from error

    def _await(self, server: Contender, loader: Loader) -> None:
        if process := self._kept.get(server.name):
            try:
                self._wait(process)
            except Died as error:
                self._lose(server, str(error))
                note(f"{server.name}: {error}")
                return
            note(f"{server.name} has started.")
        try:
            taken = [each for each in self._setup.workloads if server.takes(each)]
            self._warm_up(server, process.url if process else str(server.url), taken, loader)
        except BenchError as error:  # If it lives, each workload gets another try.
            fault = self._explain(server, process, f"in the warm-up, {error}", error)
            note(f"{server.name}: {fault}")

    def _warm_up(
        self, server: Contender, url: str, workloads: Sequence[Workload], loader: Loader
    ) -> None:
        for workload in workloads if self._warms_up else ():
            if (key := (server.name, warm_up_of(workload))) not in self._warm:
                loader.warm_up(server, url, workload)
                self._warm.add(key)

    def _explain(
        self, server: Contender, process: harness.Server | None, fault: str, error: BenchError
    ) -> str:
        fault = f"{fault}\n{_excerpt(process)}" if process else f"at {server.url} {fault}"
        exited = process and process.process.poll() is not None
        if self._setup.kept_up and (exited or isinstance(error, Died | generator.Stalled)):
            self._lose(server, fault)
        return fault

    def _lose(self, server: Contender, fault: str) -> None:
        self._lost[server.name] = fault
        if process := self._kept.get(server.name):
            harness.stop(process)


def _excerpt(process: harness.Server) -> str:
    """Without the lines that every request adds, which would bury the cause."""
    routine = ("Prefill batch", "Decode batch", '" 200 OK')
    lines = [line for line in process.log().splitlines() if not any(m in line for m in routine)]
    return f"Its log, {process.log_path}, ends:\n" + tail("\n".join(lines))
