"""The start-up checks of our attention kernels, in the model's own shape."""

import torch

from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._switches import ATTENTION, SHARED
from sglang_mm_resident.kernels._shared_attention import op, plan
from sglang_mm_resident.kernels._shared_attention.twin import shared_attention_twin
from sglang_mm_resident.kernels._step_attention import op as step_op
from sglang_mm_resident.kernels._step_attention import tiles
from sglang_mm_resident.kernels._step_attention.step import Step
from sglang_mm_resident.kernels._step_attention.twin import step_attention_twin

# Three rows share a prefix, two of them a longer one, and the last row is a graph's padding.
_ORDER, _COMMON, _LENGTHS = (2, 0, 3, 1), (530, 259, 0), (541, 70, 600, 260, 1)
_PROMPTS = {19: 19, 400: 20}  # keys, and how many of them are new


def check(tiling: plan.Tiling, page_size: int, dtype: torch.dtype, device: torch.device) -> None:
    random = selfcheck.generator()
    rows, pages = len(_LENGTHS), -(-max(_LENGTHS) // page_size)
    q = torch.randn(rows, tiling.heads, tiling.head_size, generator=random).to(device, dtype)
    shape = (2, pages, page_size, tiling.kv_heads, tiling.head_size)
    k, v = torch.randn(shape, generator=random).to(device, dtype)
    page_table = torch.randint(pages, (rows, pages), generator=random).to(device, torch.int32)
    lengths = torch.tensor(_LENGTHS, dtype=torch.int32, device=device)
    table = torch.from_numpy(plan.table(_ORDER, _LENGTHS, plan.shared_spans(_COMMON), tiling))
    arguments = (q, k, v, page_table, lengths, table.to(device), 2 * tiling.head_size**-0.5)
    with selfcheck.checking("shared attention", SHARED, tiling):
        got, right = torch.empty_like(q), torch.empty_like(q)
        op.shared_attention(got, *arguments, tiling)
        shared_attention_twin(right, *arguments)
        tolerance = _tolerance(dtype)
        selfcheck.require_close("its output", got, right, tolerance)
        # The same rows in a mixed step, behind a prompt of two tokens.
        q, page_table, lengths = _behind(q, 2), _behind(page_table, 1), _behind(lengths, 1)
        got, window = torch.zeros_like(q), lengths.new_tensor([2, 1, rows])
        op.shared_attention(got, q, k, v, page_table, lengths, *arguments[-2:], tiling, window)
        selfcheck.require_close("its output in a mixed step", got, _behind(right, 2), tolerance)


def check_step(
    tiling: plan.Tiling, page_size: int, dtype: torch.dtype, cache: torch.dtype, on: torch.device
) -> None:
    random, width = selfcheck.generator(), -(-max(_LENGTHS) // page_size)
    lengths, new = [*_PROMPTS, *_LENGTHS], [*_PROMPTS.values(), *[1] * len(_LENGTHS)]
    q = torch.randn(sum(new), tiling.heads, tiling.head_size, generator=random).to(on, dtype)
    shape = (2, width, page_size, tiling.kv_heads, tiling.head_size)
    k, v = torch.randn(shape, generator=random).to(on, cache)
    pages = torch.randint(width, (len(new), width), generator=random)
    key_slots = (pages * page_size).repeat_interleave(page_size, 1).to(on, torch.int32)
    table = torch.from_numpy(plan.table(_ORDER, _LENGTHS, plan.shared_spans(_COMMON), tiling))
    step = Step.blank(tiling, table.to(on), page_size, len(new), len(q), max(lengths))
    requests, keys = torch.tensor([range(len(new)), lengths], device=on)
    with selfcheck.checking("step attention", ATTENTION, tiling):
        step.load(key_slots, requests, keys, key_slots.new_tensor(new), len(_PROMPTS))
        live = torch.arange(width) * page_size < keys.cpu()[:, None]
        selfcheck.require_close("its page table", step.pages.cpu()[live], pages[live])
        tiles.cut(step)
        got, right = torch.zeros_like(q), torch.zeros_like(q)
        for out, attention in ((got, step_op.step_attention), (right, step_attention_twin)):
            attention(out, q, k, v, step, 2 * tiling.head_size**-0.5)
        selfcheck.require_close("its output", got, right, _tolerance(dtype))


def _tolerance(dtype: torch.dtype) -> float:
    return max(4 * torch.finfo(dtype).eps, 1e-4)


def _behind(rows: torch.Tensor, zeros: int) -> torch.Tensor:
    return torch.cat([torch.zeros_like(rows[:zeros]), rows])
