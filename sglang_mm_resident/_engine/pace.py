"""The state of mixed steps in a scheduler."""

from dataclasses import dataclass, field

from sglang_mm_resident._engine import sizes
from sglang_mm_resident._vision.runner import Piece


@dataclass
class Pace:
    step_tokens: int  # the most
    tower_work: int  # for a step with no prompt in it
    mixes: bool = True  # or pieces take turns with decode steps
    small_step: int = 0  # the size of the steps that a visit's prompts are spread over, if they are
    small_steps: int = 1  # how many of those the next visit may take
    piece: int = 0  # prompt tokens for each step of the visit that was chosen last
    backlog: int = 0  # the prompt tokens that wait
    # The image that the tower is working through, between decode steps. Prompts wait for it.
    spreading: Piece | None = None
    tower_ran: bool = False  # in this visit, on that image
    owes_decode: bool = False
    hurried: bool = False  # the host was slower than the last prompts' step, and nobody streams
    reported_at: float = 0.0
    hiding_logprobs: list[object] = field(default_factory=list)  # batches, while a step is chosen

    def choose(self, streams: int) -> int:
        """The prompt tokens for a visit, which keep half a step however many requests decode.

        Each stream's step reads the weights anyway. So the more streams a backlog has beside it,
        the smaller the pieces that keep up with it.
        """
        spreads = self.small_steps > 1 and 2 * streams <= self.small_step
        least = self.small_step if spreads else sizes.smallest_step(self.step_tokens)
        wanted = self.backlog // streams // sizes.SPACING * sizes.SPACING
        if self.hurried or not self.mixes:
            wanted = self.step_tokens
        step = min(max(wanted, least), self.step_tokens)
        self.piece = max(step - streams, step // 2)
        steps = min(self.small_steps * least, self.step_tokens) // step if spreads else 1
        return max(steps, 1) * self.piece
