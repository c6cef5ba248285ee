"""SGLang 1.0.1's DSpark draft builds MRoPE positions outside any ForwardBatch."""

from collections.abc import Callable
from typing import Any

import torch

from sglang_mm_resident._srt import compat
from sglang_mm_resident._srt.positions.admission import delta_of
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._state.deltas import pool_of


def _dspark_prefill_positions(
    original: Callable[..., torch.Tensor], batch: Any, seq_lens_cpu: torch.Tensor
) -> torch.Tensor:
    """DSpark wants these on the host. Stock relies on the table growth that we prevent."""
    if pool_of(batch.req_to_token_pool) is None:
        return original(batch, seq_lens_cpu)
    rows = []
    for mm, done, length in zip(
        batch.multimodal_inputs, batch.prefix_lens, batch.extend_lens, strict=True
    ):
        row = torch.arange(done, done + length).add_(delta_of(mm)).repeat(3, 1)
        if mm is not None and mm.mrope_positions is not None:
            given = mm.mrope_positions[:, done : done + length]
            row[:, : given.shape[1]] = given
        rows.append(row)
    return torch.cat(rows, dim=1)


def _dspark_inject(
    original: Callable[..., None],
    injector: Any,
    *,
    positions: torch.Tensor,
    batch: Any = None,
    **kwargs: Any,
) -> None:
    pool = None if batch is None else pool_of(batch.req_to_token_pool)
    if pool and getattr(injector.draft_model, "is_mrope_enabled", False):
        # Without a batch, stock takes the positions as final.
        positions, batch = pool.uniform(positions, batch.req_pool_indices), None
    original(injector, positions=positions, batch=batch, **kwargs)


def seams() -> list[Seam]:
    if not compat.IS_1:
        return []
    return [
        Seam(
            "sglang.srt.model_executor.forward_batch_info.ForwardBatch.extend_mrope_positions_cpu",
            _dspark_prefill_positions,
            uses=("batch", "seq_lens_cpu"),
        ),
        Seam(
            "sglang.srt.speculative.dspark_components.dspark_kv_inject"
            ".TargetHiddenKvInjector.inject_target_hidden",
            _dspark_inject,
            uses=("positions", "batch"),
        ),
    ]
