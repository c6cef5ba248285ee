"""Which prompts a step takes, and how much of each."""

from typing import Any, ClassVar, NamedTuple

from sglang.srt.managers.scheduler import AddReqResult, PrefillAdder

from sglang_mm_resident._engine.pace import Pace
from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt.known import stock_field
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps.leaders import Leaders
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
    """While requests decode, bounds a step's tokens and its work in the vision tower.

    The tower encodes a whole image in the step that reaches its first token, so a bound on the
    step's tokens alone would let one step start two large images.
    """

    scheduler: ClassVar[Any]
    rem_chunk_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._tower_work, self._leaders = 0.0, STATE.of(Leaders)
        self._pace = STATE[Runner].pace if has_decoders(self.running_batch) else None
        if self._pace:
            streams = self.running_batch.batch_size()
            tokens = self._pace.choose(streams, mixes=self.scheduler.spec_algorithm.is_none())
            self._step = min(tokens + streams, self._pace.step_tokens)
            self._allow(tokens)

    def add_chunked_req(self, req: Any, *args: Any, **kwargs: Any) -> Any:
        if self._pace and stock_field(req):
            self._take_stocks_step()
        self._reserve_tower(req, req.prefix_len)
        if lead := self._leaders.leads.get(req):
            self._leaders.mark_branch(self, req, lead, req.prefix_len)
        return super().add_chunked_req(req, *args, **kwargs)

    def add_one_req(self, req: Any, *args: Any, **kwargs: Any) -> Any:
        leaders, cached = self._leaders, req.prefix_len + req.host_hit_length
        # Room that was made by preempting others is for this request, now.
        if not self.preempt_list:
            if leaders.outranked(req):
                return AddReqResult.OTHER
            if leaders.follows(self, req, cached):
                self.scheduler._drop_unadmitted_match(req)
                return AddReqResult.CONTINUE
        if stock_field(req):
            # Some of what it asks for is lost if it is cut, so then it begins the next step.
            cut = req.seqlen - cached > (self.rem_chunk_tokens or req.seqlen) - self.page_size
            if self.can_run_list and (self._pace or cut):
                return AddReqResult.OTHER
            if self._pace:
                self._take_stocks_step()
        if not self._reserve_tower(req, cached):
            return AddReqResult.OTHER
        if lead := leaders.lead_of(req, cached):
            leaders.mark_branch(self, req, lead, cached)
        result = super().add_one_req(req, *args, **kwargs)
        if req in self.can_run_list[-1:]:
            leaders.admitted(req, lead, cached)
        return result

    def _allow(self, tokens: int) -> None:
        """In whole pages: linear layers' states would be cached under a rounded length."""
        pages = min(self.rem_chunk_tokens, tokens) // self.page_size
        self.rem_chunk_tokens = max(pages, 1) * self.page_size

    def _take_stocks_step(self) -> None:
        self._pace, self.scheduler.is_mixed_chunk = None, False
        self.rem_chunk_tokens = self.scheduler.chunked_prefill_size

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
                self._allow(load.first - done)
                break
            self._tower_work += load.work
        return True


def has_decoders(running_batch: Any) -> bool:
    return not running_batch.is_empty() and not running_batch.is_prefill_only
