"""What runs in a scheduler process: our ModelRunner, and the features that it prepares."""

from typing import Any

from sglang.srt.model_executor.model_runner import ModelRunner

from sglang_mm_resident._srt import (
    media,
    memory,
    moe,
    positions,
    replicas,
    reporting,
    rotary,
    steps,
    tower,
)
from sglang_mm_resident._srt.fixes import (
    compiled_rope_table,
    draft_media,
    embedding_flush,
    glm_ocr_merger,
    pooled_positions,
    prefill_deepstack,
    video_frame_attention,
)
from sglang_mm_resident._srt.seams import Seam, require

# Each has `seams()` and `prepare(runner)`.
FEATURES = (positions, rotary, moe, tower, media, steps, replicas, draft_media)
# These have only seams.
_FIXES = embedding_flush, glm_ocr_merger, pooled_positions, prefill_deepstack, video_frame_attention


class ResidentModelRunner(ModelRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require(seams())
        super().__init__(*args, **kwargs)

    def init_attention_backends(self) -> None:
        """The last step before graph capture: weights, request table and KV cache all exist."""
        super().init_attention_backends()
        for feature in (compiled_rope_table, *FEATURES):
            feature.prepare(self)


def seams() -> list[Seam]:
    return [
        Seam(
            "sglang.srt.model_executor.model_runner.ModelRunner",
            ResidentModelRunner,
            uses=("init_attention_backends",),
        ),
        *(seam for part in (reporting, memory, *FEATURES, *_FIXES) for seam in part.seams()),
    ]
