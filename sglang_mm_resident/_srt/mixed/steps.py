"""The scheduler's side of mixed steps: it paces prefill, and counts what ran."""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.schedule_batch import NextBatchPlan

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.mixed.budget import StepAdder, has_decoders, loads
from sglang_mm_resident._srt.mixed.pace import Pace
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._vision.runner import VisionRunner

_REPLAYED = status.Counter("mixed.replayed_steps", "Mixed steps replayed from a CUDA graph")
_EAGER = status.Counter("mixed.eager_steps", "Mixed steps that ran with no graph")
_UNMIXED = status.Counter("mixed.unmixed_steps", "Prefill steps that decoding requests sat out")
_TOWER = status.Counter("mixed.tower_steps", "Decode steps that followed a part of a large image")


def seams() -> list[Seam]:
    scheduler = "sglang.srt.managers.scheduler.Scheduler"
    return [
        Seam(f"{scheduler}.get_prefill_adder_class", _adder),
        Seam(f"{scheduler}.get_new_batch_prefill", _take_turns, uses=("running_batch",)),
        Seam(f"{scheduler}.run_batch", _count, uses=("batch",)),
        # The one method that sees both batches before the model does.
        Seam(
            "sglang.srt.model_executor.forward_batch_info.ForwardBatch._compute_mrope_positions",
            _hide_decode_media,
            uses=("model_runner", "batch"),
        ),
    ]


def start(step_tokens: int, tower_work: int) -> None:
    STATE.put(Pace(step_tokens, tower_work))
    status.facts["mixed.step_tokens"] = str(step_tokens)  # a number would be summed over ranks
    for counter in (_REPLAYED, _EAGER, _UNMIXED, _TOWER):
        counter.add(0)


def _adder(original: Callable[..., Any], scheduler: Any) -> Any:
    return StepAdder if STATE.get(Pace) else original(scheduler)


def _take_turns(original: Callable[..., Any], scheduler: Any, running_batch: Any) -> Any:
    """SGLang cannot mix log-probs, beams or drafts, so there a decode step follows each piece."""
    pace = STATE.get(Pace)
    if pace is None:
        return original(scheduler, running_batch)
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
        _UNMIXED.add()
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
        _TOWER.add()
        if vision.advance([pace.spreading], pace.tower_work):
            pace.spreading = None


def _count(original: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kw: Any) -> Any:
    counted = batch.forward_mode.is_mixed() and STATE.get(Pace)
    result = original(scheduler, batch, *args, **kw)
    if counted:
        (_REPLAYED if result.can_run_cuda_graph else _EAGER).add()
    return result


def _hide_decode_media(
    original: Callable[..., None], forward_batch: Any, model_runner: Any, batch: Any
) -> None:
    """Stock would walk each decode row's images, to find that none is in this step."""
    original(forward_batch, model_runner, batch)
    mixed = batch.forward_mode.is_mixed() and STATE.get(Pace)
    if mixed and batch.decoding_reqs and forward_batch.mm_inputs:
        rows = len(batch.decoding_reqs)
        forward_batch.mm_inputs = forward_batch.mm_inputs[:-rows] + [None] * rows
