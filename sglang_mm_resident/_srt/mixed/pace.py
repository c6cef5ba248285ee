"""The state of mixed steps in a scheduler."""

from dataclasses import dataclass


@dataclass
class Pace:
    step_tokens: int
    owes_decode: bool = False
    reading_since: float = 0.0
