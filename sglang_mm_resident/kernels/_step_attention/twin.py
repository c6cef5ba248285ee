"""A step's attention in plain torch. It follows the plan, so a wrong plan gives a wrong answer."""

import torch

from sglang_mm_resident.kernels._step_attention import plan
from sglang_mm_resident.kernels._step_attention.step import Step


def step_attention_twin(
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    step: Step,
    scale: float,
    value_scale: float = 1.0,
) -> None:
    first = 0
    for count, pages in zip(step.new.tolist(), _page_of_each_key(step), strict=True):
        if not count:
            continue
        key = torch.arange(len(pages), device=q.device)
        read = q[first : first + count], *(cache[pages, key % step.page_size] for cache in (k, v))
        queries, keys, values = (each.float().transpose(0, 1) for each in read)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, key <= key[-count:, None], scale=scale, enable_gqa=True
        )
        out[first : first + count] = mixed.transpose(0, 1) * value_scale
        first += count
    out[first:] = 0


def _page_of_each_key(step: Step) -> list[torch.Tensor]:
    found = [
        pages[torch.arange(length, device=pages.device) // step.page_size].long()
        for pages, length in zip(step.pages, step.lengths.tolist(), strict=True)
    ]
    if planned := found[int(step.first_planned) :]:
        order = step.plan[plan.ROWS_AT : plan.TASKS_AT].view(-1, plan.ROW_FIELDS)[:, 2].tolist()
        tasks = step.plan[plan.TASKS_AT :][: int(step.plan[0]) * plan.TASK_FIELDS]
        for start, end, source, rank, count, _ in tasks.view(-1, plan.TASK_FIELDS).tolist():
            for row in order[rank : rank + count]:
                planned[row][start:end] = planned[source][start:end]
    return found
