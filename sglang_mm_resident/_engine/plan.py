"""The plan of a run's steps, uploaded once. The device builds each step from it."""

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
        self.lengths, self.counts, self.steps = lengths, counts, int(counts.max())
        firsts = counts.cumsum() - counts
        # Where each new key goes in the request table, row after row.
        key_slots = slots.repeat(counts)
        key_places = np.arange(len(key_slots)) + (lengths - firsts).repeat(counts)
        rows = np.stack((slots, lengths, counts, firsts))
        arrays = [rows, lengths, lengths + counts, key_slots, key_places]
        _, (self.rows, self.starts, self.ends, *self.new_keys) = upload(arrays, device)

    def lengths_at(self, step: int) -> np.ndarray:
        return self.lengths + np.minimum(self.counts, step + 1)

    def pages_needed(self, page_size: int) -> int:
        return int((-self.lengths // page_size - -self.lengths_at(self.steps) // page_size).sum())
