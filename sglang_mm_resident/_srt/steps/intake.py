"""Spreads the reading of a burst of requests over several visits, while replies are streaming.

SGLang reads all that have arrived before its next step, and one with an image takes up to a
millisecond. The rest wait unread, in order, unless something urgent is behind them.
"""

import contextlib
import pickle
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

import zmq
from sglang.srt.runtime_context import get_schedule

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE

# A few requests with images, which is more than a step can prefill, or dozens with only text.
SECONDS_A_VISIT = 0.003


class Inbox:
    """Stands in for the scheduler's socket, and can tell what waits there without decoding it."""

    def __init__(self, socket: Any) -> None:
        self.socket, self.reading_since = socket, 0.0
        self._unread: deque[bytes] = deque()
        self._commands = 0

    def recv(self, flags: int) -> bytes:
        if not self._unread:
            return self.socket.recv(flags)
        self._commands -= _is_command(self._unread[0])
        return self._unread.popleft()

    def recv_pyobj(self, flags: int) -> Any:
        return pickle.loads(self.recv(flags))

    def holds_a_command(self) -> bool:
        """Such as an abort or a pause."""
        with contextlib.suppress(zmq.Again):
            while True:
                self._unread.append(self.socket.recv(zmq.NOBLOCK))
                self._commands += _is_command(self._unread[-1])
        return self._commands > 0


def _is_command(message: bytes) -> bool:
    """Both of SGLang's encodings name the message's class near its start."""
    return b"TokenizedGenerateReqInput" not in message[:160]


def seams() -> list[Seam]:
    receiver = "sglang.srt.managers.scheduler_components.request_receiver.SchedulerRequestReceiver"
    return [Seam(f"{receiver}.recv_limit_reached", _out_of_time, uses=("num_recv_reqs",))]


def _out_of_time(original: Callable[..., bool], receiver: Any, num_recv_reqs: int) -> bool:
    # Where there are priorities, any unread request may be urgent.
    if STATE[Runner].pace and not get_schedule().enable_priority_scheduling:
        if not isinstance(inbox := receiver.recv_from_tokenizer, Inbox):
            object.__setattr__(receiver, "recv_from_tokenizer", inbox := Inbox(inbox))
        if not num_recv_reqs:
            inbox.reading_since = perf_counter()
        late = perf_counter() - inbox.reading_since > SECONDS_A_VISIT
        if num_recv_reqs and late and _streams(receiver) and not inbox.holds_a_command():
            return True
    return original(receiver, num_recv_reqs)


def _streams(receiver: Any) -> bool:
    last = receiver.get_last_batch()
    decodes = last is not None and (last.forward_mode.is_decode() or last.forward_mode.is_mixed())
    return decodes and any(req.stream for req in last.reqs)
