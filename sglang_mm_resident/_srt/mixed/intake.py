"""Spreads the reading of a burst of requests over several steps, while streams are running.

SGLang reads all that have arrived before its next step, and one with an image takes a millisecond
or more. The rest wait in the socket, in order.
"""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from sglang_mm_resident._srt.mixed.pace import Pace
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE

# A few requests with images, which is more than a step can prefill, or dozens with only text.
SECONDS_A_STEP = 0.003


def seams() -> list[Seam]:
    receiver = "sglang.srt.managers.scheduler_components.request_receiver.SchedulerRequestReceiver"
    return [Seam(f"{receiver}.recv_limit_reached", _out_of_time, uses=("num_recv_reqs",))]


def _out_of_time(original: Callable[..., bool], receiver: Any, num_recv_reqs: int) -> bool:
    if pace := STATE.get(Pace):
        if not num_recv_reqs:
            pace.reading_since = perf_counter()
        elif perf_counter() - pace.reading_since > SECONDS_A_STEP and _streams(receiver):
            return True
    return original(receiver, num_recv_reqs)


def _streams(receiver: Any) -> bool:
    last = receiver.get_last_batch()
    return last is not None and (last.forward_mode.is_decode() or last.forward_mode.is_mixed())
