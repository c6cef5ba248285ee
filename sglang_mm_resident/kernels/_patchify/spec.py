"""How frames become patches."""

from typing import NamedTuple

CHANNELS = 3


class Spec(NamedTuple):
    patch: int
    merge: int
    temporal: int
    # In units of a pixel's 0 to 255, and exact in fp32.
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def width(self) -> int:
        """Of one patch."""
        return CHANNELS * self.temporal * self.patch**2
