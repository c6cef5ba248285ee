"""The runner: the one object that knows the step being launched, and takes those that follow it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import torch

from sglang_mm_resident._engine.clock import Clock
from sglang_mm_resident._engine.pace import Pace
from sglang_mm_resident._engine.plan import Plan
from sglang_mm_resident._engine.sharing import Groups
from sglang_mm_resident.kernels._advance import StepInputs, advance


class Decoder(Protocol):
    """A model's decode step, for the rows of one plan."""

    inputs: StepInputs
    cache_slots: torch.Tensor  # of the plan's new keys
    deltas: torch.Tensor
    save_every: int  # linear layers save their state at multiples of this length
    in_lockstep: bool  # whether the host must see each token before the next is sampled

    def forward(self, step: int) -> None: ...

    def see(self, step: int, tokens: list[int]) -> None:
        """The tokens that this step reads."""

    def sample(self) -> torch.Tensor: ...


@dataclass
class Visit:
    """What the layers need to know of the steps that are being launched."""

    spared_keys: int = 0  # that each layer does not read, as it reads a prefix once
    first_decoding: int = 0  # the row where those that share begin: a mixed step has prompts first


@dataclass
class Runner:
    """Each part is None while its feature is off."""

    pace: Pace | None = None  # mixed steps
    groups: Groups | None = None  # shared prefixes
    clock: Clock | None = None  # runs
    visit: Visit = field(default_factory=Visit)

    @contextlib.contextmanager
    def launching(self, visit: Visit) -> Iterator[None]:
        self.visit = visit
        try:
            yield
        finally:
            self.visit = Visit()

    def decode(self, plan: Plan, tokens: torch.Tensor, decoder: Decoder) -> torch.Tensor:
        """Launches the plan's steps, from each row's last token. Returns each step's tokens."""
        assert self.clock is not None
        sampled = []
        with self.clock.launching(plan.steps):
            if decoder.in_lockstep:
                self.clock.wait_for_last_run()
            for step in range(plan.steps):
                sources = plan.rows, tokens, decoder.cache_slots, decoder.deltas
                advance(*sources, step, decoder.save_every, *decoder.inputs)
                if decoder.in_lockstep:
                    # The copy goes ahead of the forward, which then hides the host's work.
                    on_host = tokens.to("cpu", non_blocking=True)
                    (copied := torch.get_device_module(tokens.device).Event()).record()
                decoder.forward(step)
                if decoder.in_lockstep:
                    self.clock.wait(copied)
                    decoder.see(step, on_host.tolist())
                sampled.append(tokens := decoder.sample().long())
        return torch.stack(sampled)
