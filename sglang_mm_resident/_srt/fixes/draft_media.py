"""Lines a standalone draft model's media up with its tokens.

SGLang prefills a draft on each chunk's tokens moved one place left, but looks up the media of the
unmoved chunk. If a chunk starts in an image, as after a prefix-cache hit, there is then one more
row of embeddings than there are placeholders, and a device-side assert kills the server.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode

from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE


class _DraftModules(set[torch.nn.Module]):
    pass


def seams() -> list[Seam]:
    uses = ("input_ids", "forward_batch", "language_model")
    return [Seam("sglang.srt.managers.mm_utils.prepare_mm_inputs", _align, uses)]


def prepare(runner: Any) -> None:
    """Other kinds of draft take the target's embeddings, and have no tower."""
    if runner.is_draft_worker and runner.spec_algorithm.is_standalone():
        STATE.put(_DraftModules(runner.model.modules()))


def _align(
    original: Callable[..., Any],
    input_ids: torch.Tensor,
    forward_batch: Any,
    language_model: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    batch = forward_batch
    prefills = batch.forward_mode in (ForwardMode.EXTEND, ForwardMode.MIXED)
    drafting = language_model in STATE.of(_DraftModules)
    if not (prefills and drafting and batch.contains_mm_inputs()):
        return original(input_ids, batch, language_model, *args, **kwargs)
    # Each row's last token lies beyond the target's chunk. It counts as text, so that the draft
    # starts no image before the target has.
    last = (batch.extend_start_loc + batch.extend_seq_lens - 1).long()
    vocabulary = language_model.get_input_embeddings().num_embeddings
    input_ids = input_ids.index_put((last,), input_ids[last].clamp(0, vocabulary - 1))
    prefixes, lengths = batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu
    batch.extend_prefix_lens_cpu = [prefix + 1 for prefix in prefixes]
    batch.extend_seq_lens_cpu = [length - 1 for length in lengths]
    try:
        return original(input_ids, batch, language_model, *args, **kwargs)
    finally:
        batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu = prefixes, lengths
