"""Gives 0.5.23's prefill graphs Qwen3-VL's deepstack features, which they silently drop.

These are the tower's inner features, which the first layers add to their output. A graph reads
only the buffers that it was captured with, and 0.5.23 has none for them.
"""

from collections.abc import Callable
from typing import Any

import torch

from sglang_mm_resident._srt import compat
from sglang_mm_resident._srt.seams import Seam

_MODULE = "sglang.srt.model_executor.runner.prefill_cuda_graph_runner"
_ARGUMENT = "input_deepstack_embeds"


def seams() -> list[Seam]:
    if compat.IS_1:
        return []
    return [
        Seam(f"{_MODULE}.PrefillCudaGraphRunner.capture", _allocate),
        Seam(
            f"{_MODULE}._build_layer_model_forward_kwargs",
            _bind,
            uses=("layer_model", "forward_batch"),
        ),
        Seam(
            f"{_MODULE}.PrefillCudaGraphRunner._fill_input_embeds_slot",
            _fill,
            uses=("args", "layer_kwargs", "static_num_tokens"),
        ),
    ]


def _buffer_of(layer_model: Any) -> torch.Tensor | None:
    return getattr(layer_model, "mm_resident_deepstack", None)


def _allocate(original: Callable[..., None], graphs: Any) -> None:
    runner = graphs.model_runner
    levels = max(getattr(part, "num_deepstack_embeddings", 0) for part in runner.model.modules())
    if levels and graphs.layer_model is not None:
        shape = graphs.max_num_tokens, levels * runner.model_config.hidden_size
        buffer = torch.zeros(shape, dtype=runner.dtype, device=runner.device)
        graphs.layer_model.mm_resident_deepstack = buffer
    original(graphs)


def _bind(
    original: Callable[..., dict[str, Any]], layer_model: Any, forward_batch: Any, *args: Any
) -> dict[str, Any]:
    arguments = original(layer_model, forward_batch, *args)
    if (buffer := _buffer_of(layer_model)) is not None:
        arguments[_ARGUMENT] = buffer[: len(forward_batch.input_ids)]
    return arguments


def _fill(
    original: Callable[..., None],
    graphs: Any,
    args: tuple[Any, ...],
    layer_kwargs: dict[str, Any],
    static_num_tokens: int,
) -> None:
    original(graphs, args, layer_kwargs, static_num_tokens)
    if (buffer := _buffer_of(graphs.layer_model)) is None:
        return
    filled = 0
    if (features := layer_kwargs.get(_ARGUMENT)) is not None:
        filled = len(features)
        buffer[:filled].copy_(features)
    # Or text would get the last image's features.
    buffer[filled:static_num_tokens].zero_()
