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
        slots = pages * step.page_size + key % step.page_size
        read = q[first : first + count], *(x.flatten(0, 1).index_select(0, slots) for x in (k, v))
        queries, keys, values = (each.float().transpose(0, 1) for each in read)
        # A KV head's query heads stand in a row, so that its keys are not copied for each.
        visible = (key <= key[-count:, None]).repeat(len(queries) // len(keys), 1)
        grouped = queries.reshape(len(keys), -1, q.shape[-1])
        mixed = torch.nn.functional.scaled_dot_product_attention(
            grouped[None], keys[None], values[None], visible, scale=scale
        )
        out[first : first + count] = mixed.reshape(queries.shape).transpose(0, 1) * value_scale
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
