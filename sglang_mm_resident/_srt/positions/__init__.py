"""MRoPE positions from a pool of deltas on the device, in every kind of step."""

import logging
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec

from sglang_mm_resident._excuses import Excuse
from sglang_mm_resident._srt import selfcheck, status
from sglang_mm_resident._srt.positions import admission, dspark, forward_batch, table_end
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._state.deltas import pool_of
from sglang_mm_resident._switches import PLUGIN
from sglang_mm_resident.kernels import _positions
from sglang_mm_resident.kernels._backend import backend_name

logger = logging.getLogger(__name__)


def seams() -> list[Seam]:
    return [*forward_batch.seams(), *admission.seams(), *dspark.seams(), *table_end.seams()]


def prepare(runner: Any) -> None:
    table = runner.req_to_token_pool
    status.facts["backend"] = backend_name(table.req_to_token)
    status.facts.setdefault("active", False)
    if reason := why_not(runner.model_config):
        role = "draft model" if runner.is_draft_worker else "model"
        logger.info("mm_resident: this %s runs on stock positions: %s", role, reason)
        if not runner.is_draft_worker:
            status.explain("positions", reason)
    elif pool_of(table) is None:
        pool = admission.RequestPool(table)
        selfcheck.check_samples(_positions.samples, PLUGIN, torch.float32, pool.deltas.device)
        status.facts["active"] = True
        logger.info(
            "mm_resident: MRoPE positions come from a pool of %d slots on %s (%s backend)",
            *(len(pool.deltas), pool.deltas.device, status.facts["backend"]),
        )


def why_not(model_config: Any) -> str | None:
    if not model_config.model_is_mrope:
        return Excuse.NO_MROPE()
    if get_exec().deterministic.rl_on_policy_target is not None:
        return Excuse.IGNORES_DELTA()
    return None
