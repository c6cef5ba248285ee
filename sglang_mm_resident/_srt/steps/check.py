"""The start-up check of shared attention, in the model's own shape."""

import torch

from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._switches import SHARED
from sglang_mm_resident.kernels._shared_attention import op, plan
from sglang_mm_resident.kernels._shared_attention.twin import shared_attention_twin

# Three rows share a prefix, two of them a longer one, and the last row is a graph's padding.
_ORDER, _COMMON, _LENGTHS = (2, 0, 3, 1), (530, 259, 0), (541, 70, 600, 260, 1)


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
        tolerance = max(4 * torch.finfo(dtype).eps, 1e-4)
        selfcheck.require_close("its output", got, right, tolerance)
        # The same rows in a mixed step, behind a prompt of two tokens.
        q, page_table, lengths = _behind(q, 2), _behind(page_table, 1), _behind(lengths, 1)
        got, window = torch.zeros_like(q), lengths.new_tensor([2, 1, rows])
        op.shared_attention(got, q, k, v, page_table, lengths, *arguments[-2:], tiling, window)
        selfcheck.require_close("its output in a mixed step", got, _behind(right, 2), tolerance)


def _behind(rows: torch.Tensor, zeros: int) -> torch.Tensor:
    return torch.cat([torch.zeros_like(rows[:zeros]), rows])
