"""What runs in a scheduler process: our ModelRunner, and the features that it prepares."""

from typing import Any

from sglang.srt.model_executor.model_runner import ModelRunner

from sglang_mm_resident._srt import (
    fixes,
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
from sglang_mm_resident._srt.fixes import compiled_rope_table
from sglang_mm_resident._srt.seams import Seam, require

# Each has `seams()` and `prepare(runner)`.
FEATURES = (positions, compiled_rope_table, rotary, moe, tower, media, steps, replicas, fixes)


class ResidentModelRunner(ModelRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require(seams())
        super().__init__(*args, **kwargs)

    def init_attention_backends(self) -> None:
        """The last step before graph capture: weights, request table and KV cache all exist."""
        super().init_attention_backends()
        for feature in FEATURES:
            feature.prepare(self)


def seams() -> list[Seam]:
    return [
        Seam(
            "sglang.srt.model_executor.model_runner.ModelRunner",
            ResidentModelRunner,
            uses=("init_attention_backends",),
        ),
        *reporting.seams(),
        memory.GRAPHS,
        *(seam for feature in FEATURES for seam in feature.seams()),
    ]
