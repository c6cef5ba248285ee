"""The scheduler's choice of a step: our adder bounds its prompts, which take turns if unmixed."""

import contextlib
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.schedule_batch import NextBatchPlan

from sglang_mm_resident._engine.pace import Pace
from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt.known import stock_field
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps import counters, logprobs
from sglang_mm_resident._srt.steps.adder import StepAdder, has_decoders, loads
from sglang_mm_resident._srt.steps.leaders import Leaders
from sglang_mm_resident._vision.runner import VisionRunner


def seams() -> list[Seam]:
    scheduler = "sglang.srt.managers.scheduler.Scheduler"
    return [
        Seam(f"{scheduler}.get_prefill_adder_class", _adder),
        Seam(f"{scheduler}.get_new_batch_prefill", _admit, uses=("running_batch",)),
    ]


def _adder(original: Callable[..., Any], scheduler: Any) -> Any:
    StepAdder.scheduler = scheduler
    return StepAdder if STATE[Runner].pace or STATE.of(Leaders).on else original(scheduler)


def _admit(original: Callable[..., Any], scheduler: Any, running_batch: Any) -> Any:
    STATE.of(Leaders).begin_pass(scheduler)
    if (pace := STATE[Runner].pace) is None:
        return original(scheduler, running_batch)
    mixes = scheduler.is_mixed_chunk
    plain = has_decoders(running_batch) and not any(map(stock_field, running_batch.reqs))
    scheduler.is_mixed_chunk = mixes and plain
    try:
        with logprobs.hidden(running_batch) if mixes and plain else contextlib.nullcontext():
            return _take_turns(original, scheduler, running_batch, pace)
    finally:
        scheduler.is_mixed_chunk = mixes


def _take_turns(
    original: Callable[..., Any], scheduler: Any, running_batch: Any, pace: Pace
) -> Any:
    """Where a step cannot be mixed, a decode step follows each piece."""
    owed, pace.owes_decode = pace.owes_decode, False
    if not has_decoders(running_batch):
        pace.spreading = None  # the step that reaches it does the rest
        return original(scheduler, running_batch)
    plan = NextBatchPlan(batch_to_run=None, running_batch=running_batch)
    if owed:
        return plan
    # SGLang gives a started prompt its next chunk whatever the budget says.
    if not pace.spreading and (req := scheduler.chunked_req):
        ahead = loads(req, req.prefix_len, pace.step_tokens, pace)
        pace.spreading = ahead[0].spread if ahead else None
    if not pace.spreading:
        pace.backlog = _backlog(scheduler, pace.step_tokens * running_batch.batch_size())
        plan = original(scheduler, running_batch)
    if plan.batch_to_run is None:
        _spread(pace)
    elif has_decoders(plan.running_batch):  # mixing empties the running batch
        pace.owes_decode = True
        counters.UNMIXED.add()
    return plan


def _backlog(scheduler: Any, enough: int) -> int:
    req = scheduler.chunked_req
    tokens = req.seqlen - req.prefix_len if req else 0
    for req in scheduler.waiting_queue:
        if tokens >= enough:
            break
        tokens += req.seqlen
    return tokens


def _spread(pace: Pace) -> None:
    if pace.spreading and (vision := STATE.get(VisionRunner)):
        counters.TOWER_STEPS.add()
        pace.tower_ran = True
        if vision.advance([pace.spreading], pace.tower_work):
            pace.spreading = None
