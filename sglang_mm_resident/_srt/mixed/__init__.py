"""Mixed steps: while requests decode, prompts are prefilled in small pieces inside their steps.

The launcher imports `settings` before SGLang's model code may load, so the rest is imported late.
"""

from typing import Any

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.mixed import settings
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._switches import MIXED


def seams() -> list[Seam]:
    from sglang_mm_resident._srt.mixed import deepstack, intake, stalls, steps

    switched = (steps, intake, stalls) if MIXED.on else ()
    return [seam for part in (deepstack, *switched) for seam in part.seams()]


def prepare(runner: Any) -> None:
    from sglang_mm_resident._srt.mixed import intake, steps

    if runner.is_draft_worker:
        return
    reason = settings.why_not_in_worker(runner.server_args)
    if status.decide("mixed", reason, log=MIXED.asked_for):
        steps.start(runner, settings.step_tokens(runner.server_args))
        intake.start()
