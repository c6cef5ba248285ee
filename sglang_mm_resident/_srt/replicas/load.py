"""Makes a rank's load report count the requests in a prefill or mixed step.

SGLang counts its running batch, which a mixed step empties. A rank would look idle just while it
is busiest, and draw every new request.
"""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from sglang_mm_resident._srt.replicas import why_not


def count_every_step(original: Callable[..., None], scheduler: Any) -> None:
    original(scheduler)
    if not why_not(scheduler.server_args):
        scheduler.load_inquirer = dataclasses.replace(
            scheduler.load_inquirer, get_running_batch=lambda: _admitted(scheduler)
        )


def _admitted(scheduler: Any) -> Any:
    running, step = scheduler.running_batch, scheduler.cur_batch_for_debug
    if step is None or not step.forward_mode.is_extend():
        return running
    return SimpleNamespace(reqs={req for req in (*running.reqs, *step.reqs) if not req.finished()})
