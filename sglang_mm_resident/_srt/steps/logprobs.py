"""Mixes requests that want log-probs. SGLang will not, as it would score a decode row's input.

So a batch says that it wants none while SGLang decides, and its decode rows score no input.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE


def seams() -> list[Seam]:
    batch = "sglang.srt.managers.schedule_batch.ScheduleBatch"
    return [
        Seam(f"{batch}.prepare_for_extend", _prepare),
        Seam(f"{batch}.mix_with_running", _mix, uses=("running_batch",)),
    ]


@contextlib.contextmanager
def hidden(running_batch: Any) -> Iterator[None]:
    """Also from a batch that is prepared meanwhile."""
    pace = STATE[Runner].pace
    assert pace is not None
    running_batch.return_logprob, pace.hiding_logprobs = False, [running_batch]
    try:
        yield
    finally:
        _reveal(*pace.hiding_logprobs)
        pace.hiding_logprobs = []


def _prepare(original: Callable[..., None], batch: Any) -> None:
    original(batch)
    if (pace := STATE[Runner].pace) and pace.hiding_logprobs:
        pace.hiding_logprobs.append(batch)
        batch.return_logprob = False


def _mix(original: Callable[..., None], batch: Any, running_batch: Any) -> None:
    _reveal(batch, running_batch)
    scored_from = batch.extend_logprob_start_lens + [1] * len(running_batch.reqs)
    original(batch, running_batch)
    if batch.return_logprob:
        batch.extend_logprob_start_lens = scored_from


def _reveal(*batches: Any) -> None:
    for batch in batches:
        batch.return_logprob = any(req.return_logprob for req in batch.reqs)
