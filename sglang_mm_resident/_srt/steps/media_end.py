"""Has linear layers save their state where a prompt's media end, for questions yet to arrive.

A step saves one state, by default the prompt's last, which no other question can resume from.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import mamba_checkpoint_grid

from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps.leaders import SHORTEST, Leaders

# A repeat of the whole prompt now prefills the text after the media, so that must be short.
_LONGEST_TAIL = 1 / 8


def seams() -> list[Seam]:
    batch = "sglang.srt.managers.schedule_batch.ScheduleBatch"
    return [Seam(f"{batch}._mamba_radix_cache_v2_req_prepare_for_extend", _track, uses=("req",))]


def depth_to_save(req: Any, start: int, grid: int) -> int | None:
    """In the chunk that is about to run. `start` is what was cached at the request's admission."""
    done, stop = req.prefix_len, req.extend_end
    known_branch = (req.mamba_branching_seqlen or 0) > done
    # A request for no tokens is there to cache its whole prompt, as for `n` above 1.
    if known_branch or req.multimodal_inputs is None or not req.sampling_params.max_new_tokens:
        return None
    spans = (span for item in req.multimodal_inputs.mm_items for span in item.offsets or ())
    end = max((last + 1 for _, last in spans), default=0)
    if end - start < SHORTEST or req.seqlen - end > _LONGEST_TAIL * (end - start):
        return None
    # A state can be saved only a whole number of grid steps into a chunk.
    depth = done + (min(end, stop) - done) // grid * grid
    return depth if depth > done and end < stop + grid else None


def _track(original: Callable[..., Any], batch: Any, req: Any) -> Any:
    lead = STATE.of(Leaders).leads.get(req)
    grid = mamba_checkpoint_grid(batch.tree_cache.page_size)
    if not (lead and (depth := depth_to_save(req, lead.start, grid))):
        return original(batch, req)
    # SGLang saves the last whole grid step of a chunk, so show it a chunk that ends just there.
    stop, req.extend_end = req.extend_end, min(req.extend_end, depth + 1)
    try:
        entry = original(batch, req)
    finally:
        req.extend_end = stop
    # It enters the cache at once. Had admission seen this branch, it would have added a step.
    req.mamba_branching_seqlen = depth
    return entry
