"""The plan of a run's steps, uploaded once. The device builds each step from it."""

from collections.abc import Sequence

import numpy as np
import torch

from sglang_mm_resident._state.staging import upload


class Plan:
    """Row i holds `lengths[i]` keys in request slot `slots[i]`, and takes `counts[i]` steps.

    A row that has taken its steps idles through the rest, and writes no key.
    """

    def __init__(
        self, slots: np.ndarray, lengths: np.ndarray, counts: np.ndarray, device: torch.device
    ) -> None:
        self.slots = slots
        self.lengths, self.counts, self.steps = lengths, counts, int(counts.max())
        firsts = counts.cumsum() - counts
        # Where each new key goes in the request table, row after row.
        key_slots = slots.repeat(counts)
        key_places = np.arange(len(key_slots)) + (lengths - firsts).repeat(counts)
        rows = np.stack((slots, lengths, counts, firsts))
        arrays = [rows, lengths, lengths + counts, key_slots, key_places]
        _, (self.rows, self.starts, self.ends, *self.new_keys) = upload(arrays, device)

    def from_step_before(self) -> "Plan":
        return Plan(self.slots, self.lengths - 1, self.counts + 1, self.rows.device)

    def lengths_at(self, step: int) -> np.ndarray:
        return self.lengths + np.minimum(self.counts, step + 1)

    def pages_needed(self, page_size: int) -> int:
        return int((-self.lengths // page_size - -self.lengths_at(self.steps) // page_size).sum())


class Pieces:
    """Prompts, laid end to end and cut into a piece for each step.

    Prompt i has `cached[i]` keys, and `new[i]` tokens to take. By step, `lengths` holds its keys
    after that step, and `taken` how many of them are new.
    """

    def __init__(
        self, cached: Sequence[int], new: Sequence[int], size: int, device: torch.device
    ) -> None:
        self.tokens, firsts = sum(new), np.cumsum(new) - new
        self.bounds = [*range(0, self.tokens, size), self.tokens]
        done = (np.array(self.bounds)[:, None] - firsts).clip(0, new)
        arrays = [each.astype(np.int32) for each in (done[1:] + cached, np.diff(done, axis=0))]
        _, (self.lengths, self.taken) = upload(arrays, device)

    def at(self, step: int) -> slice:
        return slice(*self.bounds[step : step + 2])
