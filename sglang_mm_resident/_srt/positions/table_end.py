"""Keeps a request inside the rotary table, which is as long as the context.

A few frames of a long clip take more positions than tokens, so SGLang's length checks miss them.
"""

from collections.abc import Callable
from typing import Any

from sglang_mm_resident._srt.positions.admission import delta_of
from sglang_mm_resident._srt.seams import Seam


def _queue(
    original: Callable[..., Any], scheduler: Any, req: Any, *args: Any, **kwargs: Any
) -> Any:
    if (delta := delta_of(req.multimodal_inputs)) > 0:
        taken, context = len(req.origin_input_ids) + delta, scheduler.model_config.context_len
        sampling = req.sampling_params
        if taken >= context:
            req.set_finish_with_abort(
                f"The prompt's video is so long that the prompt takes {taken} positions, but the "
                f"model's context length is {context}. Send a shorter video."
            )
        elif (sampling.max_new_tokens or 0) > context - taken:
            sampling.max_new_tokens = context - taken
            sampling.min_new_tokens = min(sampling.min_new_tokens, context - taken)
    return original(scheduler, req, *args, **kwargs)


def seams() -> list[Seam]:
    target = "sglang.srt.managers.scheduler.Scheduler._add_request_to_queue"
    return [Seam(target, _queue, uses=("req",))]
