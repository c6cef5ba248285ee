"""Mixed steps: while requests decode, prompts are prefilled in small pieces inside their steps.

The launcher imports `settings` before SGLang's model code may load, so the rest is imported late.
"""

from typing import Any

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.mixed import rules, settings
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._switches import MIXED


def seams() -> list[Seam]:
    from sglang_mm_resident._srt.mixed import intake, pieces, stalls, steps

    parts = (steps, pieces, intake, stalls) if MIXED.on else ()
    return [seam for part in parts for seam in part.seams()]


def prepare(runner: Any) -> None:
    from sglang_mm_resident._srt.mixed import steps

    if runner.is_draft_worker:
        return
    if status.decide("mixed", rules.why_not_resolved(runner.server_args), log=MIXED.asked_for):
        steps.start(*settings.step_limits(runner.server_args))
