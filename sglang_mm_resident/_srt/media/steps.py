"""Gives a prefill step its embeddings from the vision runner."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers import mm_schedule

from sglang_mm_resident._srt.media.item import is_ours, pieces_of
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._vision.runner import DraftVisionRunner, VisionRunner


def _encode_ahead(original: Callable[..., None], batch: Any) -> None:
    """By now the scheduler has matched each prefix and cut each chunk. So this encodes just what
    the step itself would, and the device works while the host builds the batch.
    """
    if (vision := STATE.get(VisionRunner)) and vision.runs_ahead:
        pieces = [
            piece
            for req in batch.reqs
            if req.multimodal_inputs is not None
            for piece in pieces_of(req.multimodal_inputs.mm_items, req.prefix_len, req.extend_end)
        ]
        if pieces:
            vision.encode(pieces)
    original(batch)


def _embed(
    original: Callable[..., Any],
    tower: Any,
    items: list[Any],
    ends: list[int],
    prefixes: list[int],
    lengths: list[int],
    offsets: Any,
    input_ids: torch.Tensor,
) -> tuple[torch.Tensor | None, torch.Tensor]:
    if not any(map(is_ours, items)):
        return original(tower, items, ends, prefixes, lengths, offsets, input_ids)
    draft = STATE.get(DraftVisionRunner)
    vision = draft if draft and draft.model is tower.__self__ else STATE.get(VisionRunner)
    assert vision is not None, "the front process and this scheduler disagree about media"
    # In the prompt's order: our pieces, and the rows of whatever else shares the step.
    parts: list[Any] = []
    for first, last, done, length in zip(ends, ends[1:], prefixes, lengths, strict=False):
        for item in items[first:last]:
            if is_ours(item):
                parts += pieces_of([item], done, done + length)
                continue
            alone = [item], [0, 1], [done], [length], [item.offsets]
            rows = mm_schedule._get_precomputed_embedding(*alone)
            rows = original(tower, *alone, input_ids)[0] if rows is None else rows
            if rows is not None:
                parts.append(rows.to(input_ids.device, non_blocking=True))
    if not parts:
        return None, input_ids
    gathered = iter(vision.gather([part for part in parts if not torch.is_tensor(part)]))
    parts = [part if torch.is_tensor(part) else next(gathered) for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts), input_ids


def _precomputed(original: Callable[..., Any], items: list[Any], *args: Any) -> Any:
    """Stock raises if only some requests bring embeddings. `_embed` takes them one by one."""
    return None if any(map(is_ours, items)) else original(items, *args)


def seams() -> list[Seam]:
    managers = "sglang.srt.managers"
    return [
        Seam(f"{managers}.schedule_batch.ScheduleBatch.prepare_for_extend", _encode_ahead),
        Seam(
            f"{managers}.mm_schedule._get_chunked_prefill_embedding",
            _embed,
            uses=("data_embedding_func", "embedding_items", "items_size", "items_offset_list"),
        ),
        Seam(f"{managers}.mm_schedule._get_precomputed_embedding", _precomputed, uses=("items",)),
    ]
