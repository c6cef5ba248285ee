"""The state of mixed steps in a scheduler."""

from dataclasses import dataclass, field

from sglang_mm_resident._engine import sizes
from sglang_mm_resident._vision.runner import Piece


@dataclass
class Pace:
    step_tokens: int  # the most
    tower_work: int  # for a step with no prompt in it
    backlog: int = 0  # the prompt tokens that wait
    # The image that the tower is working through, between decode steps. Prompts wait for it.
    spreading: Piece | None = None
    tower_ran: bool = False  # in this visit, on that image
    owes_decode: bool = False
    hurried: bool = False  # the host was slower than the last prompts' step, and nobody streams
    reported_at: float = 0.0
    hiding_logprobs: list[object] = field(default_factory=list)  # batches, while a step is chosen

    def choose(self, streams: int, mixes: bool) -> int:
        """The prompt tokens for a step, which keep half of it however many requests decode.

        Each stream's step reads the weights anyway. So the more streams a backlog has beside it,
        the smaller the pieces that keep up with it.
        """
        wanted = self.backlog // streams // sizes.SPACING * sizes.SPACING
        if self.hurried or not mixes:
            wanted = self.step_tokens
        step = min(max(wanted, sizes.smallest_step(self.step_tokens)), self.step_tokens)
        return max(step - streams, step // 2)
