"""Tells the supported SGLang versions apart, and finds what moved between them."""

from typing import Any

from sglang.srt.model_executor.forward_batch_info import ForwardBatch

# Told by a feature, since a build from source may carry any version number.
IS_1 = hasattr(ForwardBatch, "extend_mrope_positions_cpu")

if IS_1:
    from sglang.srt.managers.req_types import (
        MultimodalDataItem,
        MultimodalInputs,
        MultimodalProcessorOutput,
    )
    from sglang.srt.multimodal.media_io import get_mm_http_session
    from sglang.srt.multimodal.media_io import get_video_bytes as video_bytes
    from sglang.srt.multimodal.modality import Modality
else:
    from sglang.srt.managers.schedule_batch import (
        Modality,
        MultimodalDataItem,
        MultimodalInputs,
        MultimodalProcessorOutput,
    )
    from sglang.srt.utils.common import get_mm_http_session
    from sglang.srt.utils.common import get_video_bytes as video_bytes

__all__ = [
    "IS_1",
    "Modality",
    "MultimodalDataItem",
    "MultimodalInputs",
    "MultimodalProcessorOutput",
    "get_mm_http_session",
    "ragged_verify_layout",
    "stock_clamps_after_silu",
    "video_bytes",
]


def ragged_verify_layout(forward_batch: ForwardBatch) -> Any:
    holder = forward_batch if IS_1 else forward_batch.spec_info
    return getattr(holder, "ragged_verify_layout", None)


def stock_clamps_after_silu() -> bool:
    """0.5.23's MoE runner ignores a gemm1_clamp_limit that comes without gemm1_alpha."""
    return IS_1
