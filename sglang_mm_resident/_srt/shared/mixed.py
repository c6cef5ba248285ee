"""Splits a mixed step's attention: the backend takes the prompts, and our kernel the decode rows.

The backend's own metadata is not touched, so a step is right whether or not it ends up sharing.
"""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.shared.decode import SPARED
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._state.staging import upload

STEPS = status.Counter("shared.mixed.steps", "Mixed steps that read a prefix once for its rows")
REPLAYED = status.Counter("shared.mixed.replayed_steps", "Of those, the ones in a full CUDA graph")


class Split:
    """`keys` and `starts` show the backend each decode row as an empty slot, like its padding.

    `window` shows our kernel where those rows are. Graphs hold the addresses of all three.
    """

    def __init__(self, slots: int, device: torch.device) -> None:
        self.active = False  # only while a step that shares is being launched or captured
        self.spared = 0
        self._slots = slots
        self._bytes, (self.window, self.keys, self.starts) = upload(self._arrays([], [], 0), device)

    def place(self, cached: Sequence[int], new: Sequence[int], decode_rows: int) -> None:
        """Takes each row's cached and new tokens. Call it on the stream that will run the step."""
        upload(self._arrays(cached, new, decode_rows), self._bytes.device, into=self._bytes)

    @contextlib.contextmanager
    def sharing(self, spared: int) -> Iterator[None]:
        """The graph runner turns a step down by clearing `active`."""
        self.active, self.spared = True, spared
        try:
            yield
            if self.active and spared:
                STEPS.add()
                SPARED.add(spared)
        finally:
            self.active = False

    def _arrays(self, cached: Sequence[int], new: Sequence[int], rows: int) -> list[np.ndarray]:
        prompts = len(new) - rows
        tokens = sum(new[:prompts])
        keys, starts = np.zeros(self._slots, np.int32), np.full(self._slots + 1, tokens, np.int32)
        keys[:prompts] = np.add(cached[:prompts], new[:prompts])
        starts[: prompts + 1] = np.cumsum([0, *new[:prompts]])
        return [np.array([tokens, prompts, rows], np.int32), keys, starts]


def start(slots: int, device: torch.device) -> None:
    STATE.put(Split(slots, device))
    STEPS.add(0)
    REPLAYED.add(0)


def active_split() -> Split | None:
    split = STATE.get(Split)
    return split if split and split.active else None
