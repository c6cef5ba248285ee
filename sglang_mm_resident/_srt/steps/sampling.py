"""Samples with our kernel when every row has a small top-k.

FlashInfer's sampler reads the vocabulary many times over, which can outlast a small model's step.
"""

from collections.abc import Callable
from typing import Any

import torch

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._switches import RUNS
from sglang_mm_resident.kernels import _advance, _top_k


def seams() -> list[Seam]:
    target = "sglang.srt.layers.sampler.Sampler._sample_from_probs"
    return [Seam(target, _sample, uses=("probs", "sampling_info"))]


def check_kernels(vocabulary: int, device: torch.device) -> None:
    """Both of those that runs launch."""
    selfcheck.check_samples(
        lambda draw: (_advance.sample(), _top_k.sample(draw, vocabulary)),
        *(RUNS, torch.float32, device),
    )


def _sample(
    original: Callable[..., Any], sampler: Any, probs: Any, sampling_info: Any, *args: Any
) -> Any:
    info, top_k = sampling_info, sampling_info.facts.max_top_k
    plain = not info.facts.seeded and info.sampling_mask_batch_indices is None
    fits = top_k and top_k <= _top_k.LARGEST_K and probs.dtype == torch.float32
    if not (plain and fits and probs.is_contiguous() and STATE[Runner].clock):
        return original(sampler, probs, info, *args)
    # Ranks share torch's seed, so they draw alike.
    uniforms = torch.rand(len(probs), dtype=probs.dtype, device=probs.device)
    return _top_k.sample_top_k(probs, info.top_ks, info.top_ps, info.min_ps, uniforms), None
