"""The state of mixed steps in a scheduler."""

from dataclasses import dataclass

from sglang_mm_resident._vision.runner import Piece


@dataclass
class Pace:
    step_tokens: int
    tower_work: int  # for a step with no prompt in it
    # The image that the tower is working through, between decode steps. Prompts wait for it.
    spreading: Piece | None = None
    owes_decode: bool = False
    reading_since: float = 0.0
