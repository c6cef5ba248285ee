"""A plan's tasks and tails in plain torch."""

import torch

from sglang_mm_resident.kernels._shared_attention import plan


def shared_attention_twin(
    out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    table: torch.Tensor,
    scale: float,
    window: torch.Tensor | None = None,
) -> None:
    if window is not None:
        token, row, count = window.tolist()
        out, q = out[token : token + count], q[token : token + count]
        page_table, lengths = page_table[row : row + count], lengths[row : row + count]
    page_size, kv_heads = k.shape[1:3]
    queries = q.float().unflatten(1, (kv_heads, -1)) * scale
    mixed = torch.zeros_like(queries)
    log_weight = torch.full_like(queries[..., :1], -torch.inf)

    def attend(rows: list[int], source: int, start: int, end: int) -> None:
        key = torch.arange(start, end, device=q.device)
        slots = page_table[source, key // page_size].long(), key % page_size
        scores = torch.einsum("rhgd,nhd->rhgn", queries[rows], k[slots].float())
        joined = torch.logaddexp(log_weight[rows], scores.logsumexp(-1, keepdim=True))
        part = torch.einsum("rhgn,nhd->rhgd", (scores - joined).exp(), v[slots].float())
        mixed[rows] = mixed[rows] * (log_weight[rows] - joined).exp() + part
        log_weight[rows] = joined

    records = table[plan.ROWS_AT : plan.TASKS_AT].view(-1, plan.ROW_FIELDS)[: len(q)]
    tails, _, _, order = records.T.tolist()
    tasks = table[plan.TASKS_AT :][: int(table[0]) * plan.TASK_FIELDS].view(-1, plan.TASK_FIELDS)
    for start, end, source, rank, count, _ in tasks.tolist():
        attend(order[rank : rank + count], source, start, end)
    for row, length in enumerate(lengths.tolist()):
        attend([row], row, tails[row], length)
    out.copy_(mixed.flatten(1, 2))
