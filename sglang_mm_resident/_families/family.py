"""What a model family declares."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    tower: str  # the kind of its vision tower
    needs_sglang_1: bool = False
