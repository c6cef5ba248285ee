"""A prefix that requests share is prefilled once, and each step's decode rows read its keys once.

The parts import what only SGLang 1.0.1 has, so they are imported late.
"""

from typing import Any

from sglang.srt.arg_groups import overrides

from sglang_mm_resident._features import NEEDS_SGLANG_1
from sglang_mm_resident._srt import compat, flags, status
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._switches import SHARED

_CONFLICTING_FLAGS = ("disable_radix_cache", "enable_deterministic_inference", "dllm_algorithm")


def seams() -> list[Seam]:
    if not (SHARED.on and compat.IS_1):
        return []
    from sglang_mm_resident._srt.shared import attention, media_end, prefill

    return [*prefill.seams(), *media_end.seams(), *attention.seams()]


def prepare(runner: Any) -> None:
    if runner.is_draft_worker:
        return
    config = overrides.resolving_view(runner.server_args)
    if not status.decide("shared", why_not(config), log=SHARED.asked_for):
        return
    from sglang_mm_resident._srt.shared import attention, prefill

    prefill.start()
    attention.prepare(runner, config)


def why_not(config: Any) -> str | None:
    if not SHARED.on:
        return f"{SHARED.variable} is off"
    if not compat.IS_1:
        return f"it {NEEDS_SGLANG_1}"
    if config.pp_size > 1:
        return "--pp-size is above 1"
    return flags.first_set(config, _CONFLICTING_FLAGS)
