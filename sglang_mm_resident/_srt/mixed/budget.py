"""How much prefill one step may take while other requests wait for their next token."""

from typing import Any, NamedTuple

from sglang.srt.managers.scheduler import AddReqResult, PrefillAdder

from sglang_mm_resident._srt.mixed.pace import Pace
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._vision.runner import Piece, VisionRunner


class Load(NamedTuple):
    """What an image, or a step of a clip, asks of the vision tower."""

    first: int  # the index of its first token
    work: float  # 0 if its embedding is at hand
    spread: Piece | None = None  # set if it is encoded over several steps, before its prefill


def loads(req: Any, start: int, tokens: int, pace: Pace) -> list[Load]:
    """Those in a range of the request's prompt, in order."""
    if req.multimodal_inputs is None:
        return []
    items, stop = req.multimodal_inputs.mm_items, start + tokens
    if (vision := STATE.get(VisionRunner)) is None:
        spans = sorted(span for item in items for span in item.offsets)
        return [Load(first, last + 1 - first) for first, last in spans if start <= first < stop]
    pieces = sorted(vision.pieces(items, start, stop), key=lambda piece: piece.first)
    work = {piece.key: vision.work(piece) for piece in vision.missing(pieces)}
    found = []
    for piece in pieces:
        cost = work.pop(piece.key, 0)
        large = vision.runs_ahead and cost > pace.tower_work
        found.append(Load(piece.first, cost, piece if large else None))
    return found


class StepAdder(PrefillAdder):
    """Bounds a step's tokens, and its work in the vision tower.

    The tower encodes a whole image in the step that reaches its first token, so a bound on the
    step's tokens alone would let one step start two large images.
    """

    rem_chunk_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._tower_work = 0.0
        self._pace = STATE.get(Pace) if has_decoders(self.running_batch) else None
        if self._pace:
            # Prompts keep half a step, however many requests decode.
            streams = self.running_batch.batch_size()
            self._step = step = self._pace.step_for(streams)
            room = max(step - streams, step // 2)
            self.rem_chunk_tokens = min(self.rem_chunk_tokens, max(room, self.page_size))

    def add_chunked_req(self, req: Any, *args: Any, **kwargs: Any) -> Any:
        self._reserve_tower(req, req.prefix_len)
        return super().add_chunked_req(req, *args, **kwargs)

    def add_one_req(self, req: Any, *args: Any, **kwargs: Any) -> Any:
        before = self._tower_work, self.rem_chunk_tokens
        if not self._reserve_tower(req, req.prefix_len + req.host_hit_length):
            return AddReqResult.OTHER
        result = super().add_one_req(req, *args, **kwargs)
        if req not in self.can_run_list[-1:]:  # it may be waiting for a prefix, as others pass
            self._tower_work, self.rem_chunk_tokens = before
        return result

    def _reserve_tower(self, req: Any, done: int) -> bool:
        """Ends the chunk before the first image that does not fit. False if none of them fits."""
        if not (pace := self._pace):
            return True
        for index, load in enumerate(loads(req, done, self.rem_chunk_tokens, pace)):
            # An image above the limit that cannot be spread gets a step's tower to itself.
            crowds = 0 < self._tower_work > self._step - load.work and load.work
            if load.spread or crowds:
                if not index:
                    pace.spreading = load.spread
                    return False
                self.rem_chunk_tokens = max(load.first - done, self.page_size)
                break
            self._tower_work += load.work
        return True


def has_decoders(running_batch: Any) -> bool:
    return not running_batch.is_empty() and not running_batch.is_prefill_only
