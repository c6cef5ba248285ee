"""Threads for SGLang's own downloader, whose guards all stay, and a way to hang up on it."""

import contextlib
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sglang_mm_resident._srt import compat
from sglang_mm_resident._vision.tasks import in_thread

THREADS = 256
PER_REQUEST = 16

Result = TypeVar("Result")


class _Line:
    """The socket that one download is using. Once that ends, the socket may serve another."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._hung_up = False

    def use(self, connected: socket.socket | None) -> None:
        with self._lock:
            self._socket = connected
            if connected and self._hung_up:
                raise InterruptedError("its request ended")

    def hang_up(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._hung_up = True
            if self._socket:
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # beneath any TLS


class Downloads:
    def __init__(self) -> None:
        self._here = threading.local()
        self._threads = ThreadPoolExecutor(THREADS, "mm_resident-download", self._watch_session)

    async def run(self, work: Callable[..., Result], *args: Any) -> Result:
        """Cancelling this closes the connection that `work` is waiting on."""
        line = _Line()
        try:
            return await in_thread(self._threads, self._on_line, line, work, *args)
        finally:
            line.hang_up()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _on_line(self, line: _Line, work: Callable[..., Result], *args: Any) -> Result:
        self._here.line = line
        try:
            return work(*args)
        finally:
            line.use(None)

    def _watch_session(self) -> None:
        """SGLang gives each thread an HTTP session. Subclass its connections, guards and all."""
        here = self._here

        def watched(pool: Any) -> type:
            class Connection(pool.ConnectionCls):
                def getresponse(self, *args: Any, **kwargs: Any) -> Any:
                    here.line.use(self.sock)
                    return super().getresponse(*args, **kwargs)

            return type(pool.__name__, (pool,), {"ConnectionCls": Connection})

        for adapter in set(compat.get_mm_http_session().adapters.values()):
            pools = adapter.poolmanager.pool_classes_by_scheme
            adapter.poolmanager.pool_classes_by_scheme = {
                scheme: watched(pool) for scheme, pool in pools.items()
            }
