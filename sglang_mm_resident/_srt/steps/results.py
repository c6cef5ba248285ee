"""Gives each request a run's tokens one by one, through SGLang's own checks, up to its first stop.

Given several at once, SGLang would try stop strings in the order of their list, and before EOS.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.scheduler_components.output_streamer import DEFAULT_FORCE_STREAM_INTERVAL
from sglang.srt.managers.utils import GenerationBatchResult

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps import linear, slots
from sglang_mm_resident._srt.steps.decoders import Forwarded
from sglang_mm_resident._srt.steps.grammars import Ahead

_LISTS = (
    "top_logprobs_val",
    "top_logprobs_idx",
    "token_ids_logprobs_val",
    "token_ids_logprobs_idx",
)


class Steps(NamedTuple):
    """A run's steps after the one that SGLang took."""

    rows: Any
    counts: list[int]
    result: Any  # of all those steps' rows, step after step
    in_use: object  # by the device, though the scheduler's stream allocated it

    @classmethod
    def copied(cls, decoder: Forwarded, tokens: torch.Tensor) -> "Steps":
        """Starts the copy to the host."""
        output, rows, steps = LogitsProcessorOutput(None), decoder.rows, decoder.outputs
        if rows.return_logprob:
            output.next_token_logprobs = torch.cat([step.next_token_logprobs for step in steps])
            for name in (f"next_token_{name}" for name in _LISTS):
                if getattr(steps[0], name) is not None:
                    setattr(output, name, [row for step in steps for row in getattr(step, name)])
        result = GenerationBatchResult(output, can_run_cuda_graph=decoder.replayed)
        result.next_token_ids = tokens.flatten()
        result.copy_done = torch.get_device_module(tokens.device).Event()
        result.copy_to_cpu(rows.return_logprob)
        return cls(rows, decoder.plan.counts.tolist(), result, decoder)


@dataclass
class Run:
    saves: list[linear.Save]
    steps: Steps | None = None


def seams() -> list[Seam]:
    scheduler = "sglang.srt.managers.scheduler.Scheduler"
    parts = "sglang.srt.managers.scheduler_components"
    processor = f"{parts}.batch_result_processor.SchedulerBatchResultProcessor"
    return [
        Seam(f"{processor}.process_batch_result_prefill", _after_prompts, ("batch", "result")),
        Seam(f"{processor}.process_batch_result_decode", _after_decoding, ("batch", "result")),
        Seam(f"{parts}.request_retirer.RequestRetirer.release", _release, uses=("req",)),
        Seam(f"{scheduler}._reqs_finishing_inflight", _finishing, uses=("batch",)),
        Seam(f"{scheduler}.should_process_last_batch_early", _grammars_are_ahead),
        Seam(f"{scheduler}._sampling_barrier", _wait_for_tokens),
    ]


def _run_of(result: Any) -> Run | None:
    return getattr(result, "mm_resident_run", None)


def _wait(result: Any) -> None:
    if result.copy_done is not None and (clock := STATE[Runner].clock):
        clock.wait(result.copy_done)


def _after_prompts(original: Callable[..., None], processor: Any, batch: Any, result: Any) -> None:
    """First tokens go out before any later steps have ended."""
    _wait(result)
    if not ((run := _run_of(result)) and run.steps):
        return original(processor, batch, result)
    if batch.has_grammar:
        processor.resolve_output_ids(result, batch)
    original(processor, batch, result)
    processor.process_batch_result_decode(run.steps.rows, _commit(processor, run, None))


def _after_decoding(original: Callable[..., None], processor: Any, batch: Any, result: Any) -> None:
    if run := _run_of(result):
        _wait(result)
        if run.steps:
            batch, result = run.steps.rows, _commit(processor, run, result)
        else:
            _file_saves(processor, run, batch, uncommitted=1)
    if result.output_emitted and batch.return_logprob:  # those are sent too
        batch = copy.copy(batch)
        batch.return_logprob = False
    original(processor, batch, result)


def _commit(processor: Any, run: Run, first: Any) -> Any:
    """Sends the tokens, and returns the result from which SGLang releases what has finished."""
    assert run.steps is not None
    rows, counts, result, _ = run.steps
    _wait(result)
    parts = [(first, [1] * len(counts))] if first else []
    live = {row: req for row, req in enumerate(rows.reqs) if processor.still_in_batch(req)}
    lengths = {row: len(req.output_ids) for row, req in live.items()}
    for part, part_counts in (*parts, (result, counts)):
        tokens = part.next_token_ids.tolist()
        processor.move_logprobs_to_cpu(batch=rows, logits_output=part.logits_output)
        for row, req in live.items():
            for place in range(row, row + part_counts[row] * len(counts), len(counts)):
                if req.finished():
                    break
                _append(processor, req, tokens[place], part.logits_output, place)
    for req in rows.reqs:
        if isinstance(req.grammar, Ahead):
            req.grammar = req.grammar.grammar
    _file_saves(processor, run, rows, uncommitted=0)
    _send(processor, rows, {req: lengths[row] for row, req in live.items()})
    added = [req.output_ids[lengths[i] :] if i in live else None for i, req in enumerate(rows.reqs)]
    return GenerationBatchResult(
        can_run_cuda_graph=result.can_run_cuda_graph,
        num_correct_drafts=sum(len(each) for each in added if each) - len(added),
        output_ids=added,
        emitted_accept_tokens=added,
        output_emitted=True,
    )


def _append(processor: Any, req: Any, token: int, output: Any, place: int) -> None:
    if req.grammar is not None and processor._accept_grammar_tokens(req, token)[1]:
        return req.update_finish_state(0)  # it has been aborted
    req.output_ids.append(token)
    processor._maybe_update_reasoning_tokens(req, token)
    req.update_finish_state()
    if req.return_logprob:
        lists = {name: getattr(output, f"next_token_{name}") for name in _LISTS}
        processor.logprob_result_processor.append_output_token_logprobs(
            req, token, output.next_token_logprobs[place], row=place, **lists
        )


def _file_saves(processor: Any, run: Run, batch: Any, uncommitted: int) -> None:
    """None past a stop, where the device went on and the reply did not."""
    for save in run.saves:
        if processor.still_in_batch(save.req) and save.length < save.req.seqlen + uncommitted:
            linear.file(save, batch)


def _send(processor: Any, rows: Any, old_lengths: dict[Any, int]) -> None:
    """SGLang sends unstreamed output at exact multiples of an interval, which a run may pass."""
    due, interval = [], DEFAULT_FORCE_STREAM_INTERVAL
    for req, before in old_lengths.items():
        req.time_stats.set_last_decode_finish_time()
        if req.finished():
            req.time_stats.set_completion_time()
        elif not req.stream and len(req.output_ids) // interval > before // interval:
            due.append(req)
            req.stream = True
    processor.output_streamer.stream_output(list(old_lengths), rows.return_logprob)
    for req in due:
        req.stream = False


def _release(original: Callable[..., None], retirer: Any, req: Any, **options: Any) -> None:
    """After an abort, SGLang would take every slot of a run in flight to hold the reply's keys."""
    if req.finished_len is None and req.kv.kv_committed_len > req.seqlen and STATE[Runner].clock:
        req.finished_len = len(req.output_ids)
    original(retirer, req, **options)


def _finishing(original: Callable[..., list[Any]], scheduler: Any, batch: Any) -> list[Any]:
    """SGLang counts on one token in flight."""
    if not any(run and run.steps for run in _in_flight(scheduler)):
        return original(scheduler, batch)
    return [req for req in batch.reqs if req.inflight_steps and slots.room(req) <= 0]


def _grammars_are_ahead(original: Callable[..., bool], scheduler: Any, last_batch: Any) -> bool:
    """A retraction would drop tokens that they have accepted."""
    runs = _in_flight(scheduler) if last_batch else []
    ahead = any(run and run.steps and run.steps.rows.has_grammar for run in runs)
    return ahead or original(scheduler, last_batch)


def _in_flight(scheduler: Any) -> list[Run | None]:
    return [_run_of(step.result) for step in scheduler.inflight_steps]


def _wait_for_tokens(original: Callable[..., Any], scheduler: Any) -> Any:
    """So that the clock does not take the wait for the host's work."""
    for step in scheduler.inflight_steps:
        if step.batch.has_grammar:
            _wait(step.result)
    return original(scheduler)
