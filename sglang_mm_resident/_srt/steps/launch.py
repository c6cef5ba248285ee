"""The launch of a visit: the step that the scheduler chose, and the decode steps that follow it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sglang.srt.runtime_context import get_schedule

from sglang_mm_resident._engine.clock import Clock, Overlap
from sglang_mm_resident._engine.plan import Plan
from sglang_mm_resident._engine.runner import Runner, Visit
from sglang_mm_resident._engine.sharing import Groups
from sglang_mm_resident._srt.known import stock_field
from sglang_mm_resident._srt.ranks import agreed
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps import counters, decoders, linear, slots
from sglang_mm_resident._srt.steps.prefixes import cached_prefix
from sglang_mm_resident._srt.steps.results import Run, Steps
from sglang_mm_resident.kernels._step_attention.plan import MOST_ROWS


def seams() -> list[Seam]:
    return [Seam("sglang.srt.managers.scheduler.Scheduler.run_batch", _visit, uses=("batch",))]


def _visit(original: Callable[..., Any], scheduler: Any, batch: Any, *args: Any, **kw: Any) -> Any:
    runner, mode = STATE[Runner], batch.forward_mode
    mixed_rows = batch.decoding_reqs if mode.is_mixed() else []
    rows = batch.reqs if mode.is_decode() else mixed_rows
    visit = Visit(first_decoding=len(batch.reqs) - len(rows))
    if rows and runner.groups:
        with _step_stream(scheduler):
            visit.spared_keys = _spared_keys(runner.groups, rows)
    paced_rows = len(mixed_rows) if runner.pace else 0
    with runner.launching(visit), _without_decode_media(batch, paced_rows):
        result = original(scheduler, batch, *args, **kw)
    counters.VISITS.add()
    counters.STEPS.add()
    _count_sharing(visit, 1, result.can_run_cuda_graph)
    if paced_rows:
        (counters.REPLAYED if result.can_run_cuda_graph else counters.EAGER).add()
    if runner.clock:
        result.mm_resident_run = _run(scheduler, runner, runner.clock, batch)
    return result


def _run(scheduler: Any, runner: Runner, clock: Clock, batch: Any) -> Run:
    stream = scheduler.forward_stream if get_schedule().launches_before_result else None
    clock.begin(stream, batch.after_idle_gap)
    decodes = batch.forward_mode.is_decode()
    prompt_tokens = 0 if decodes else batch.extend_num_tokens
    run = Run(linear.take_over(batch) if decodes else [])
    if plan := _plan(scheduler, runner, clock, batch, prompt_tokens):
        rows, cache_slots = slots.extend(scheduler, batch, plan)
        run.saves += linear.follow(rows, plan)
        with _step_stream(scheduler, after_scheduler=True):
            run.steps = _decode(scheduler, runner, rows, plan, cache_slots)
        counters.STEPS.add(plan.steps)
    clock.end(stream, prompt_tokens, plan.steps if plan else 0)
    return run


def _plan(scheduler: Any, runner: Runner, clock: Clock, batch: Any, tokens: int) -> Plan | None:
    """Every rank decides alike."""
    if runner.pace and runner.pace.tower_ran:  # that took the time of a run
        runner.pace.tower_ran = False
        return None
    others = scheduler.running_batch
    if others is not batch and not others.is_empty():  # they sit this step out
        return None
    chunked = slots.unfinished_prompt(batch)
    if batch.is_prefill_only or not (reqs := [req for req in batch.reqs if req is not chunked]):
        return None
    model_runner = scheduler.tp_worker.model_runner
    if reason := next(filter(None, map(stock_field, batch.reqs)), None):
        counters.SINGLE_STEPS.add(reason)
        return None
    if not decoders.serves(model_runner, len(reqs)):
        counters.SINGLE_STEPS.add("rows")
        return None
    streams = any(req.stream for req in itertools.chain(batch.reqs, scheduler.waiting_queue))
    backlog = bool(tokens and (scheduler.waiting_queue or chunked))
    steps = agreed(clock.steps(tokens, streams, _overlap(model_runner, batch), backlog))
    if runner.pace and tokens:
        runner.pace.hurried = steps > 1 and not streams
    later = min(steps, linear.longest_run(batch)) - 1
    return slots.plan_for(batch, reqs, later) if later else None


def _overlap(model_runner: Any, batch: Any) -> Overlap:
    if not get_schedule().launches_before_result:
        return Overlap.NEVER
    if batch.has_grammar:
        return Overlap.NONE
    return Overlap.LAST_STEP if decoders.plans_on_host(model_runner) else Overlap.WHOLE


def _decode(scheduler: Any, runner: Runner, rows: Any, plan: Plan, cache_slots: Any) -> Steps:
    relay = scheduler.future_map
    rows.input_ids = last_tokens = relay.output_tokens_buf[rows.req_pool_indices]
    visit = Visit(_spared_keys(runner.groups, rows.reqs) if runner.groups else 0)
    with runner.launching(visit):
        decoder = decoders.choose(scheduler.tp_worker.model_runner, rows, plan, cache_slots)
        tokens = runner.decode(plan, last_tokens, decoder)
    _count_sharing(visit, plan.steps, decoder.replayed)
    relay.stash_bonus_tokens(rows.req_pool_indices, tokens[-1])
    return Steps.copied(decoder, tokens)


def _spared_keys(groups: Groups, reqs: Sequence[Any]) -> int:
    if len(reqs) > MOST_ROWS:
        counters.UNSHARED.add("rows")
        return 0
    if any(req.beam_group for req in reqs):  # a beam's rows are not its requests
        return 0
    return groups.prepare([cached_prefix(req) for req in reqs], [req.seqlen for req in reqs])


def _count_sharing(visit: Visit, steps: int, replayed: bool) -> None:
    if visit.spared_keys:
        (counters.SHARED_MIXED if visit.first_decoding else counters.SHARED_DECODES).add(steps)
        counters.SHARED_REPLAYED.add(steps * bool(visit.first_decoding and replayed))
        counters.NOT_READ.add(visit.spared_keys * steps)


def _step_stream(scheduler: Any, after_scheduler: bool = False) -> Any:
    if not get_schedule().launches_before_result:
        return contextlib.nullcontext()
    if after_scheduler:
        scheduler.forward_stream.wait_stream(scheduler.schedule_stream)
    return scheduler.forward_stream_ctx


@contextlib.contextmanager
def _without_decode_media(batch: Any, rows: int) -> Iterator[None]:
    """Stock would walk each decode row's images, to find that none is in this step."""
    media = batch.multimodal_inputs
    if rows:
        batch.multimodal_inputs = media[:-rows] + [None] * rows
    try:
        yield
    finally:
        batch.multimodal_inputs = media
