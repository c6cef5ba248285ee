"""Copies a step's embeddings to their rows. The host knows those, so no mask is searched."""

from collections.abc import Callable
from typing import Any

import torch

from sglang_mm_resident._srt.media.item import is_ours, pieces_of
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._vision.runner import VisionRunner


def seams() -> list[Seam]:
    uses = ("input_ids", "forward_batch", "language_model", "kwargs")
    return [Seam("sglang.srt.managers.mm_utils.prepare_mm_inputs", _place, uses)]


def _all_ours(batch: Any) -> bool:
    """Under speculation, SGLang also keeps the embeddings for the draft."""
    if not (batch.forward_mode.is_extend() and batch.mm_inputs):
        return False
    items = [item for media in batch.mm_inputs if media is not None for item in media.mm_items]
    return bool(items) and all(map(is_ours, items)) and batch.spec_algorithm.is_none()


def _place(
    original: Callable[..., torch.Tensor | None],
    input_ids: torch.Tensor,
    forward_batch: Any,
    language_model: Any,
    kwargs: dict[str, Any],
    *args: Any,
    **options: Any,
) -> torch.Tensor | None:
    batch, vision = forward_batch, STATE.get(VisionRunner)
    if vision is None or not _all_ours(batch):
        return original(input_ids, batch, language_model, kwargs, *args, **options)
    pieces, places, first_row = [], [], 0
    requests = batch.mm_inputs, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu
    for media, done, length in zip(*requests, strict=False):
        for piece in pieces_of(media.mm_items, done, done + length) if media else ():
            offset = first_row + piece.first - done
            pieces.append(piece)
            places.append(place := slice(offset + piece.start, offset + piece.stop))
            input_ids[place].fill_(media.video_token_id if piece.key.video else media.im_token_id)
        first_row += length
    batch.mm_inputs = None  # so SGLang embeds every token as text
    embeds = original(input_ids, batch, language_model, kwargs, *args, **options)
    if embeds is None or not pieces:  # a later stage of a pipeline embeds nothing
        return embeds
    gathered, width = vision.gather(pieces), embeds.shape[1]
    # Any further columns are the tower's inner features, for the first layers.
    if inner := gathered[0].shape[1] - width:
        deepstack = kwargs["input_deepstack_embeds"] = embeds.new_zeros(len(embeds), inner)
    for place, rows in zip(places, gathered, strict=True):
        embeds[place] = rows[:, :width]
        if inner:
            deepstack[place] = rows[:, width:]
    return embeds
