"""How many steps a run takes, and what the clock makes of a device's events."""

from collections import deque
from types import SimpleNamespace

import pytest
import torch

from sglang_mm_resident._engine import clock
from sglang_mm_resident._engine.clock import Clock, Costs, Overlap


def costs(step, visit, launch=0.1):
    """In milliseconds. A thousand prompt tokens take 20."""
    return Costs(64, step / 1000, launch / 1000, 0.02, 1000, deque([visit / 1000]))


@pytest.mark.parametrize(
    ("given", "prompt_tokens", "limit", "overlap", "steps"),
    [
        (Costs(64), 0, 0.1, Overlap.WHOLE, 1),
        (costs(7, 3), 0, 0.025, Overlap.WHOLE, 1),
        (costs(1.1, 4), 0, 0.025, Overlap.WHOLE, 6),
        (costs(1.1, 11), 500, 0.025, Overlap.WHOLE, 8),
        (costs(1.1, 12), 1000, 0.025, Overlap.WHOLE, 1),
        (costs(1.1, 40), 0, 0.025, Overlap.WHOLE, 22),
        (costs(1.1, 40), 1000, 0.025, Overlap.WHOLE, 5),
        (costs(1.1, 40), 2000, 0.025, Overlap.WHOLE, 1),
        (costs(1.1, 400), 0, 0.1, Overlap.WHOLE, 64),
        (costs(1, 4, launch=2.2), 0, 0.025, Overlap.WHOLE, 11),
        (costs(2.2, 4), 0, 0.025, Overlap.LAST_STEP, 11),
        (costs(7, 4), 0, 0.025, Overlap.LAST_STEP, 1),
        (costs(2.2, 4), 0, 0.025, Overlap.NONE, 11),
        (costs(2.2, 12), 500, 0.025, Overlap.NONE, 1),
        (costs(2.2, 12), 200, 0.025, Overlap.NONE, 10),
        (costs(7, 8), 0, 0.025, Overlap.NONE, 1),
        (costs(7, 3), 0, 0.025, Overlap.NEVER, 3),
    ],
)
def test_the_least_run_that_hides_the_host(given, prompt_tokens, limit, overlap, steps):
    assert given.steps(prompt_tokens, limit, overlap, backlog=False) == steps


@pytest.mark.parametrize(
    ("given", "overlap", "steps"),
    [
        (costs(1.1, 45, launch=0.4), Overlap.WHOLE, 12),  # launches may take a tenth of a visit
        (costs(1.1, 24.5), Overlap.WHOLE, 6),  # and fill only what the device would idle
        (costs(1.1, 19), Overlap.WHOLE, 1),
        (costs(1.1, 45), Overlap.LAST_STEP, 5),
        (costs(1.1, 45), Overlap.NONE, 1),
    ],
)
def test_waiting_prompts_come_before_long_runs(given, overlap, steps):
    assert given.steps(1000, 0.1, overlap, backlog=True) == steps
    assert given.steps(1000, 0.1, overlap, backlog=False) > steps


class Machine:
    """A host that launches work, and a device that does it in order. Times are in milliseconds."""

    def __init__(self, monkeypatch):
        self.host = self.device = self.busy = 0.0
        module = SimpleNamespace(Stream=lambda priority: "idle", Event=self._event)
        monkeypatch.setattr(torch, "get_device_module", lambda _: module)
        monkeypatch.setattr(clock, "perf_counter", lambda: self.host / 1000)
        self.clock, self._results = Clock(torch.device("cuda"), 64), deque()

    def _event(self, enable_timing=False):
        def record(stream):
            event.at = self.host if stream == "idle" else max(self.host, self.device)

        event = SimpleNamespace(record=record, query=lambda: event.at <= self.host)
        event.synchronize = lambda: setattr(self, "host", max(self.host, event.at))
        event.elapsed_time = lambda later: later.at - event.at
        return event

    def _launch(self, host, device):
        self.host += host
        self.device, self.busy = max(self.device, self.host) + device, self.busy + device

    def visit(self, host, step, prompt_tokens=0):
        """As the overlap loop does. Returns the run's steps."""
        self._launch(host, step + prompt_tokens / 100)
        self.clock.begin("steps", after_idling=False)
        if later := self.clock.steps(prompt_tokens, True, Overlap.WHOLE, False) - 1:
            with self.clock.launching(later):
                for _ in range(later):
                    self._launch(0.1, step)
        self.clock.end("steps", prompt_tokens, later)
        self._results.append(done := self._event())
        done.record("steps")
        if len(self._results) > 1:
            self.clock.wait(self._results.popleft())
        return later + 1


@pytest.mark.parametrize(("step", "steps"), [(1.1, 6), (3, 3), (7, 1)])
def test_the_clock_settles_where_the_device_is_never_idle(monkeypatch, step, steps):
    machine = Machine(monkeypatch)
    for _ in range(20):
        machine.visit(40, 2 * step)  # another load, which must be forgotten
    for _ in range(30):
        machine.visit(4, step)
    start, busy = machine.device, machine.busy
    assert {machine.visit(4, step) for _ in range(20)} == {steps}
    assert machine.busy - busy == pytest.approx(machine.device - start)


def test_a_prompt_counts_towards_the_limit(monkeypatch):
    machine = Machine(monkeypatch)
    for _ in range(30):
        runs = machine.visit(30, 1.1), machine.visit(30, 1.1, prompt_tokens=1500)
    assert runs == (22, 9)
