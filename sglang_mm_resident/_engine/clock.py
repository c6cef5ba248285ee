"""Measures what a visit costs the host and a step costs the device, and sizes runs from that."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from time import perf_counter
from typing import Any, NamedTuple

import torch

STREAMING_SECONDS, OTHER_SECONDS = 0.025, 0.1
# Where the host computes the steps itself, there is nothing to hide, and runs are only tested.
STEPS_ON_CPU = 8
# The newest time's weight in a mean, and how far a run outlasts the host's usual visit.
_NEW, _MARGIN = 0.3, 1.5
# The share of a visit for which a run's launches may keep waiting prompts from the host.
_DELAY = 0.1


class Overlap(Enum):
    """How much of a run is left for the device when the host turns to its next visit."""

    WHOLE = auto()
    LAST_STEP = auto()  # the host waits for each step before it launches another
    NONE = auto()  # it also needs the last token, if the run has several steps
    NEVER = auto()  # it needs that of a single step too


@dataclass
class Costs:
    """Times are in seconds."""

    most_steps: int
    step: float = 0.0  # a decode step, on the device
    launch: float = 0.0  # such a step within a run, on the host
    # Of recent steps that held prompts, with their images. Both fade alike.
    prompt_seconds: float = 0.0
    prompt_tokens: float = 0.0
    visits: deque[float] = field(default_factory=lambda: deque(maxlen=8))  # on the host

    def steps(self, prompt_tokens: int, limit: float, overlap: Overlap, backlog: bool) -> int:
        """The fewest that keep the device busy through the next visit, within the limit.

        Under a backlog of prompts, long runs would finish requests faster than visits admit them,
        and the device would be busy with a few rows. So it then gets only steps that cost little.
        """
        if not (self.step and self.visits):
            return 1
        first = max(self.step, prompt_tokens * self.prompt_seconds / max(self.prompt_tokens, 1))
        later = max(self.step, self.launch)
        most = min(max(int((limit - first) / later), 0), self.most_steps - 1)
        visit = sum(self.visits) / len(self.visits)
        if backlog:
            on_host = self.launch if overlap is Overlap.WHOLE else later
            most = min(most, int(_DELAY * visit / (on_host or later)))
        if overlap is Overlap.NEVER:
            more = most
        elif overlap is Overlap.NONE and (backlog or (prompt_tokens and 2 * first > visit)):
            more = 0  # the next visit can hide behind these prompts, but not behind a run
        elif overlap is Overlap.NONE:
            singly = max(visit, first) + most * max(visit, self.step)
            more = most if visit + first + most * later < singly else 0
        elif (exposed := (1 if backlog else _MARGIN) * visit - first) <= 0:
            more = 0
        elif overlap is Overlap.LAST_STEP or self.launch >= self.step:
            more = most
        else:
            more = min(math.ceil(exposed / (self.step - self.launch)), most)
        return 1 + more


class _Marks(NamedTuple):
    """Events that time a run on the device."""

    before: Any  # the end of the run before
    launched: Any  # on an idle stream, so it tells when the host had launched the first step
    first: Any
    last: Any
    prompt_tokens: int
    later_steps: int


class Clock:
    """Call `begin` once a visit's first step is launched, and `end` after its last."""

    def __init__(self, device: torch.device, most_steps: int) -> None:
        self.costs = Costs(most_steps)
        self._on_cpu, self._module = device.type == "cpu", torch.get_device_module(device)
        self._idle_stream = None if self._on_cpu else self._module.Stream(priority=-1)
        self._running: deque[_Marks] = deque()
        self._last = self._launched = self._first = None
        self._began_at = self._set_aside = 0.0

    def begin(self, stream: Any, after_idling: bool) -> None:
        now = perf_counter()
        if not after_idling:
            self.costs.visits.append(now - self._began_at - self._set_aside)
        self._began_at, self._set_aside = now, 0.0
        if not self._on_cpu:
            self._launched, self._first = self._mark(self._idle_stream), self._mark(stream)
            while self._running and self._running[0].last.query():
                self._learn(self._running.popleft())

    def steps(self, prompt_tokens: int, streams: bool, overlap: Overlap, backlog: bool) -> int:
        if self._on_cpu:
            return min(STEPS_ON_CPU, self.costs.most_steps)
        limit = STREAMING_SECONDS if streams else OTHER_SECONDS
        return self.costs.steps(prompt_tokens, limit, overlap, backlog)

    def end(self, stream: Any, prompt_tokens: int, later_steps: int) -> None:
        if self._on_cpu:
            return
        before, self._last = self._last, self._mark(stream) if later_steps else self._first
        if before is not None:
            marks = before, self._launched, self._first, self._last
            self._running.append(_Marks(*marks, prompt_tokens, later_steps))

    def wait_for_last_run(self) -> None:
        if self._last is not None:
            self.wait(self._last)

    def wait(self, event: Any) -> None:
        with self.waiting():
            event.synchronize()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        start = perf_counter()
        yield
        self._set_aside += perf_counter() - start

    @contextlib.contextmanager
    def launching(self, steps: int) -> Iterator[None]:
        """That time grows with the run, so it is no part of the visit that the run must hide."""
        start, before = perf_counter(), self._set_aside
        yield
        spent, waited = perf_counter() - start, self._set_aside - before
        self._set_aside = before + spent
        self.costs.launch = _mean(self.costs.launch, (spent - waited) / steps)

    def _mark(self, stream: Any) -> Any:
        event = self._module.Event(enable_timing=True)
        event.record(stream)
        return event

    def _learn(self, run: _Marks) -> None:
        """A device that waited for the host is charged only what it did after the launch."""
        run.launched.synchronize()
        costs = self.costs
        starts = run.before, run.launched
        first = max(min(start.elapsed_time(run.first) for start in starts), 0.01) / 1000
        if run.prompt_tokens:
            costs.prompt_seconds = (1 - _NEW) * costs.prompt_seconds + first
            costs.prompt_tokens = (1 - _NEW) * costs.prompt_tokens + run.prompt_tokens
        if run.later_steps:
            each = run.first.elapsed_time(run.last) / 1000 / run.later_steps
            costs.step = _mean(costs.step, each)
        elif not run.prompt_tokens:
            costs.step = _mean(costs.step, first)


def _mean(old: float, new: float) -> float:
    """One stall, as when a kernel compiles, must not rule the next runs."""
    return old + _NEW * (min(new, 3 * old) - old) if old else new
