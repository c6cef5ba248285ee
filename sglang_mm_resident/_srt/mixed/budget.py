"""How much prefill one step may take while other requests wait for their next token."""

from typing import Any

from sglang.srt.managers.scheduler import AddReqResult, PrefillAdder

from sglang_mm_resident._srt.mixed.pace import Pace
from sglang_mm_resident._srt.state import STATE


class StepAdder(PrefillAdder):
    """Bounds a step's tokens, and the image tokens that it sends through the vision tower.

    The tower encodes a whole image in the step that reaches its first token, so a bound on the
    step's tokens alone would let one step start two large images.
    """

    rem_chunk_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        pace = STATE.get(Pace)
        assert pace is not None
        self.step_tokens, self._tower_tokens = pace.step_tokens, 0
        self._paced = has_decoders(self.running_batch)
        if self._paced:
            # Prompts keep half a step, however many requests decode.
            room = max(self.step_tokens - self.running_batch.batch_size(), self.step_tokens // 2)
            self.rem_chunk_tokens = min(self.rem_chunk_tokens, max(room, self.page_size))

    def add_chunked_req(self, req: Any, *args: Any, **kwargs: Any) -> Any:
        self._reserve_tower(req, req.prefix_len)
        return super().add_chunked_req(req, *args, **kwargs)

    def add_one_req(self, req: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._reserve_tower(req, req.prefix_len + req.host_hit_length):
            return AddReqResult.OTHER
        return super().add_one_req(req, *args, **kwargs)

    def _reserve_tower(self, req: Any, done: int) -> bool:
        """Ends the chunk before the first image that does not fit. False if none of them fits."""
        if not self._paced or req.multimodal_inputs is None:
            return True
        spans = sorted(span for item in req.multimodal_inputs.mm_items for span in item.offsets)
        before = self._tower_tokens
        for first, last in spans:
            if not done <= first < done + self.rem_chunk_tokens:
                continue
            tokens = self._tower_tokens + last + 1 - first
            # An image above the limit gets a step's tower to itself.
            if tokens > self.step_tokens and self._tower_tokens:
                if self._tower_tokens == before:
                    return False
                self.rem_chunk_tokens = max(first - done, self.page_size)
                break
            self._tower_tokens = tokens
        return True


def has_decoders(running_batch: Any) -> bool:
    return not running_batch.is_empty() and not running_batch.is_prefill_only
