"""Tells the supported SGLang versions apart, and finds what moved between them."""
# ruff: noqa: F401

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
