"""SGLang looks `token_indices_to_pool` up among one step's tokens, and dies if any is elsewhere."""

from collections.abc import Callable
from typing import Any

from sglang_mm_resident._srt.seams import Seam


def seams() -> list[Seam]:
    managers = "sglang.srt.managers"
    return [
        Seam(f"{managers}.scheduler.Scheduler._add_request_to_queue", _queue, uses=("req",)),
        Seam(f"{managers}.schedule_batch.Req._compute_max_prefix_len", _no_cached_prefix),
    ]


def _queue(original: Callable[..., Any], scheduler: Any, req: Any, *args: Any, **kw: Any) -> Any:
    tokens, chunk = len(req.origin_input_ids), scheduler.chunked_prefill_size
    if req.token_indices_to_pool is not None and chunk and tokens > chunk:
        req.token_indices_to_pool = None
        req.set_finish_with_abort(
            f"token_indices_to_pool needs the whole prompt in one step, but it has {tokens} "
            f"tokens and --chunked-prefill-size is {chunk}."
        )
    return original(scheduler, req, *args, **kw)


def _no_cached_prefix(original: Callable[..., int], req: Any, input_len: int) -> int:
    return original(req, input_len) if req.token_indices_to_pool is None else 0
