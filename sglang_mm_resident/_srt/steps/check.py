"""The start-up check of our attention kernels, in the model's own shape."""

import torch

from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._switches import ATTENTION
from sglang_mm_resident.kernels._step_attention import op, plan, tiles
from sglang_mm_resident.kernels._step_attention.step import Step
from sglang_mm_resident.kernels._step_attention.twin import step_attention_twin

# Three rows share a prefix, two of them a longer one, and the last row is a graph's padding.
_ORDER, _COMMON, _LENGTHS = (2, 0, 3, 1), (530, 259, 0), (541, 70, 600, 260, 1)
_PROMPTS = {19: 19, 400: 20}  # keys, and how many of them are new


def check(
    tiling: plan.Tiling, page_size: int, dtype: torch.dtype, cache: torch.dtype, on: torch.device
) -> None:
    random, width = selfcheck.generator(), -(-max(_LENGTHS) // page_size)
    lengths, new = [*_PROMPTS, *_LENGTHS], [*_PROMPTS.values(), *[1] * len(_LENGTHS)]
    q = torch.randn(sum(new), tiling.heads, tiling.head_size, generator=random).to(on, dtype)
    shape = (2, width, page_size, tiling.kv_heads, tiling.head_size)
    k, v = torch.randn(shape, generator=random).to(on, cache)
    pages = torch.randint(width, (len(new), width), generator=random)
    key_slots = (pages * page_size).repeat_interleave(page_size, 1).to(on, torch.int32)
    table = torch.from_numpy(plan.table(_ORDER, plan.shared_spans(_COMMON), tiling))
    step = Step.blank(tiling, table.to(on), page_size, len(new), len(q), max(lengths))
    requests, keys = torch.tensor([range(len(new)), lengths], device=on)
    with selfcheck.checking("step attention", ATTENTION, tiling):
        step.load(key_slots, requests, keys, key_slots.new_tensor(new), len(_PROMPTS))
        live = torch.arange(width) * page_size < keys.cpu()[:, None]
        selfcheck.require_close("its page table", step.pages.cpu()[live], pages[live])
        tiles.cut(step)
        got, right = torch.zeros_like(q), torch.zeros_like(q)
        for out, attention in ((got, op.step_attention), (right, step_attention_twin)):
            attention(out, q, k, v, step, 2 * tiling.head_size**-0.5)
        selfcheck.require_close("its output", got, right, max(4 * torch.finfo(dtype).eps, 1e-4))
