"""The seams between SGLang's scheduler and our runner: mixed steps, shared prefixes and runs.

The launcher imports `settings` before SGLang's model code may load, and the rest imports what only
SGLang 1.0.1 has. So that is imported late.
"""

from typing import Any

from sglang.srt.arg_groups import overrides

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps import rules, settings
from sglang_mm_resident._switches import ATTENTION, MIXED, RUN_STEPS, RUNS, SHARED


def seams() -> list[Seam]:
    from sglang_mm_resident._srt.compat import IS_1

    if not IS_1:
        return []
    from sglang_mm_resident._srt.steps import (
        admit,
        intake,
        launch,
        logprobs,
        media_end,
        pieces,
        results,
        sampling,
        stalls,
    )

    parts = [
        launch,
        *([admit] if MIXED.on or SHARED.on else []),
        *([pieces, intake, logprobs, stalls] if MIXED.on else []),
        *([media_end] if SHARED.on else []),
        *([results, sampling] if RUNS.on else []),
    ]
    return [seam for part in parts for seam in part.seams()]


def prepare(model_runner: Any) -> None:
    from sglang_mm_resident._srt.compat import IS_1

    if model_runner.is_draft_worker:
        return
    args = model_runner.server_args
    config = overrides.resolving_view(args)
    mixes = status.decide("mixed", rules.why_not_mixed_resolved(args), log=MIXED.asked_for)
    shares = status.decide("shared", rules.why_not_shared(config), log=SHARED.asked_for)
    why_no_runs = rules.why_no_runs(args) or rules.why_no_runs_loaded(model_runner)
    runs = status.decide("runs", why_no_runs, log=RUNS.asked_for)
    why_not_ours = rules.why_not_attention_resolved(args)
    attends = status.decide("attention", why_not_ours, log=ATTENTION.asked_for)
    if not IS_1:
        return
    from sglang_mm_resident._engine.clock import Clock
    from sglang_mm_resident._engine.pace import Pace
    from sglang_mm_resident._engine.runner import Runner
    from sglang_mm_resident._engine.sharing import Groups
    from sglang_mm_resident._srt.steps import sampling
    from sglang_mm_resident._srt.steps.backend import backend_of
    from sglang_mm_resident._srt.steps.leaders import Leaders

    runner, backend = STATE.put(Runner()), backend_of(model_runner)
    device = model_runner.req_to_token_pool.req_to_token.device
    status.zero("runs")
    if mixes:
        runner.pace = Pace(*settings.step_limits(args))
        # A number would be summed over ranks.
        status.facts["mixed.step_tokens"] = str(runner.pace.step_tokens)
    STATE.put(Leaders(on=shares))
    if shares and status.decide("shared.decode", rules.why_no_read_once(args), log=False):
        status.zero("shared.mixed")
        runner.groups = Groups(backend.tiling, model_runner.kv_cache_dtype.itemsize, device)
    if attends:
        backend.prepare(model_runner, config.cuda_graph_config)
    if runs:
        runner.clock = Clock(device, RUN_STEPS.value or 1)
        sampling.check_kernels(model_runner.model_config.vocab_size, device)
