"""Gives a worker its pool, after checking the position kernels on the worker's own device."""

import itertools
import logging
from typing import Any

import torch
from sglang.srt.runtime_context import get_exec

from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._srt import admission, compat, forward_batch, status
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident.kernels import _positions
from sglang_mm_resident.kernels._backend import backend_name, uses_triton

logger = logging.getLogger(__name__)


def seams() -> list[Seam]:
    return [*forward_batch.seams(), *admission.seams(), *compat.seams()]


def prepare(runner: Any) -> None:
    table = runner.req_to_token_pool
    status.facts["backend"] = backend_name(table.req_to_token)
    status.facts.setdefault("active", False)
    if reason := _why_stock(runner):
        role = "draft model" if runner.is_draft_worker else "model"
        logger.info("mm_resident: this %s runs on stock positions: %s", role, reason)
    elif admission.pool_of(table) is None:
        pool = admission.RequestPool(table)
        check_kernels(len(pool.deltas), pool.deltas.device)
        status.facts["active"] = True
        logger.info(
            "mm_resident: MRoPE positions come from a pool of %d slots on %s (%s backend)",
            *(len(pool.deltas), pool.deltas.device, pool.backend),
        )


def _why_stock(runner: Any) -> str | None:
    if not runner.model_config.model_is_mrope:
        return "it does not use MRoPE"
    if get_exec().deterministic.rl_on_policy_target is not None:
        return "--rl-on-policy-target ignores the delta on purpose"
    return None


def check_kernels(num_slots: int, device: torch.device) -> None:
    """Compare every variant with its twin on the CPU. This also compiles them all."""
    random = torch.Generator().manual_seed(0)
    deltas = torch.randint(-500, 500, (num_slots,), generator=random)
    lengths = torch.tensor([1, 700, 2, 33, 4], dtype=torch.int32)
    starts = lengths.cumsum(0, dtype=torch.int32) - lengths
    triton = uses_triton(deltas.to(device))
    for index_type, slot_type in itertools.product(_positions.INDEX_DTYPES, repeat=2):
        indices = torch.randint(500, 9000, (750,), generator=random, dtype=index_type)
        slots = torch.randint(num_slots, (5,), generator=random, dtype=slot_type)
        for kernel, twin, *arguments in (
            (_positions.decode_triton, _positions.decode_torch, indices[:5], slots, deltas),
            (_positions.uniform_triton, _positions.uniform_torch, indices, slots, deltas),
            (
                *(_positions.ragged_triton, _positions.ragged_torch),
                *(indices, slots, deltas, starts, lengths),
            ),
        ):
            on_device = kernel if triton else twin
            got = on_device(*(tensor.to(device) for tensor in arguments))
            if not torch.equal(got.cpu(), twin(*arguments)):
                raise LaunchError(
                    f"The position kernel {on_device.__name__} is wrong on {device}. Launch stock "
                    "SGLang, with SGLANG_MM_RESIDENT=0, and please report this."
                )
