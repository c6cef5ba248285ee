"""What runs in a scheduler process: our ModelRunner, and the features that it prepares."""

from collections.abc import Callable
from typing import Any

from sglang.srt.model_executor.model_runner import ModelRunner

from sglang_mm_resident._srt import mixed, moe, positions, rotary, status, tower
from sglang_mm_resident._srt.positions.admission import pool_of
from sglang_mm_resident._srt.seams import Seam, require

# Each has `seams()` and `prepare(runner)`.
FEATURES = (positions, rotary, mixed, moe, tower)


class ResidentModelRunner(ModelRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require(seams())
        super().__init__(*args, **kwargs)

    def init_attention_backends(self) -> None:
        """The last step before graph capture: weights, request table and KV cache all exist."""
        super().init_attention_backends()
        for feature in FEATURES:
            feature.prepare(self)


def _report_status(original: Callable[..., Any], scheduler: Any, recv_req: Any) -> Any:
    reply = original(scheduler, recv_req)
    pool = pool_of(scheduler.req_to_token_pool)
    reply.internal_state["mm_resident"] = status.snapshot(pool.uploaded if pool else 0)
    return reply


def seams() -> list[Seam]:
    return [
        Seam(
            "sglang.srt.model_executor.model_runner.ModelRunner",
            ResidentModelRunner,
            uses=("init_attention_backends",),
        ),
        Seam("sglang.srt.managers.scheduler.Scheduler.get_internal_state", _report_status),
        *(seam for feature in FEATURES for seam in feature.seams()),
    ]
