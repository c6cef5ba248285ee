"""Keeps SGLang's own kernels from holding up a step that streams are waiting for."""

from collections.abc import Callable
from typing import Any

import torch

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE

# A graph's tokens times its request slots. At this size, joining split attention takes an H200
# about 13 us a layer; at 256 tokens and 512 slots it takes 200, which is most of the step.
_MOST_SPLIT_CELLS = 8192


def seams() -> list[Seam]:
    graphs = "sglang.srt.model_executor.runner.prefill_cuda_graph_runner.PrefillCudaGraphRunner"
    return [
        Seam(f"{graphs}.capture_one_shape", _capture_unsplit, uses=("size",)),
        Seam("sglang.srt.mem_cache.allocation.write_cache_indices", _align, ("out_cache_loc",)),
    ]


def _capture_unsplit(original: Callable[..., None], graphs: Any, size: int, **options: Any) -> None:
    """FlashAttention splits a small step's keys, then joins them for every slot, used or not."""
    runner = graphs.model_runner
    backend = getattr(runner.attn_backend, "prefill_backend", runner.attn_backend)
    costly = graphs._is_full_backend and size * graphs._capture_req_slots > _MOST_SPLIT_CELLS
    chooses = getattr(backend, "num_splits", None) == 0
    if not (costly and chooses and STATE[Runner].pace):
        return original(graphs, size, **options)
    backend.num_splits = 1
    try:
        return original(graphs, size, **options)
    finally:
        backend.num_splits = 0


def _align(
    original: Callable[..., None], out_cache_loc: torch.Tensor, *args: Any, **kw: Any
) -> None:
    """This is a slice of the free list. Triton would compile again for one at an odd offset."""
    aligned = out_cache_loc.data_ptr() % 16 == 0
    original(out_cache_loc if aligned else out_cache_loc.clone(), *args, **kw)
