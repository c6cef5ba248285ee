"""SiLU-multiply and FP8 quantisation in one launch, between an MoE layer's two products."""

from typing import Any

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.moe import calls, masked, routed
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._switches import MOE

NO_EXPERTS = "no layer has FP8 experts on the triton or deep_gemm runner"


def seams() -> list[Seam]:
    return [*routed.seams(), *masked.seams()] if MOE.on else []


def prepare(runner: Any) -> None:
    """Checks, and so compiles, every variant of the kernels that the runner's model will call."""
    status.zero("moe")
    reason = _check(runner)
    status.decide("moe.draft" if runner.is_draft_worker else "moe", reason, log=MOE.asked_for)


def why_not_on_this_server() -> str | None:
    return None if MOE.on else f"{MOE.variable} is off"


def _check(runner: Any) -> str | None:
    if reason := why_not_on_this_server():
        return reason
    layers = [layer for layer in runner.model.modules() if hasattr(layer, "w13_weight")]
    plans = {masked.plan_for(layer) or routed.plan_for(layer, runner.dtype) for layer in layers}
    reasons = sorted(calls.REASONS.explanations[plan] for plan in plans if isinstance(plan, str))
    variants = [plan for plan in plans if plan and not isinstance(plan, str)]
    if not variants:
        return "; ".join(reasons) or NO_EXPERTS
    checked = STATE.of(calls.Checked)
    checked.on = True
    for variant in variants:
        checked.add(variant)
    return None
