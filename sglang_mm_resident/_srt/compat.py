"""Everything that differs between the SGLang versions that we support."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch

from sglang_mm_resident._srt.admission import delta_of, pool_of
from sglang_mm_resident._srt.seams import Seam

# Told by a feature, since a build from source may carry any version number.
_IS_1 = hasattr(ForwardBatch, "extend_mrope_positions_cpu")

if _IS_1:
    from sglang.srt.managers.req_types import MultimodalInputs
else:
    from sglang.srt.managers.schedule_batch import MultimodalInputs

__all__ = ["MultimodalInputs", "ragged_verify_layout", "seams", "stock_clamps_after_silu"]


def ragged_verify_layout(forward_batch: ForwardBatch) -> Any:
    holder = forward_batch if _IS_1 else forward_batch.spec_info
    return getattr(holder, "ragged_verify_layout", None)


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


def _attend_within_frames(
    original: Callable[..., torch.Tensor], tower: Any, x: torch.Tensor, grid_thw: torch.Tensor
) -> torch.Tensor:
    """Qwen2.5-VL's vision tower must treat a video's frames apart; in 0.5.23 they mix."""
    frames = [[1, h, w] for t, h, w in grid_thw.tolist() for _ in range(t)]
    if len(frames) > len(grid_thw):
        grid_thw = grid_thw.new_tensor(frames)
    return original(tower, x, grid_thw)


def stock_clamps_after_silu() -> bool:
    """0.5.23's MoE runner ignores a gemm1_clamp_limit that comes without gemm1_alpha."""
    return _IS_1


def seams() -> list[Seam]:
    if not _IS_1:
        tower = "sglang.srt.models.qwen2_5_vl.Qwen2_5_VisionTransformer.forward"
        return [Seam(tower, _attend_within_frames, uses=("x", "grid_thw"))]
    # The DSpark draft builds MRoPE positions outside any ForwardBatch.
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
