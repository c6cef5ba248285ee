"""A layer's decode attention over a shared prefix, beside FlashAttention 3 as SGLang calls it."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sglang_mm_resident.kernels._shared_attention import op, plan

from . import timing
from .report import Report

# Query heads, KV heads and their size.
SHAPES = {"Qwen3-VL-8B": (32, 8, 128), "Qwen2.5-VL-7B": (28, 4, 128), "Qwen3.5-9B": (16, 4, 256)}
PREFIXES, ROWS = (1200, 3800, 11_600), (8, 32)
_CACHE_BYTES, _MOST_LAYERS = 128 * 2**20, 16


def layers_for(slots: int, kv_heads: int, size: int) -> int:
    """Enough that none finds its keys in L2."""
    return min(-(-_CACHE_BYTES // (4 * slots * kv_heads * size)) + 1, _MOST_LAYERS)


@dataclass
class Batch:
    """`groups` prefixes with `rows` rows behind each, and `lone` rows that share nothing."""

    shape: tuple[int, int, int]
    prefix: int
    rows: int
    groups: int = 1
    lone: int = 0
    own: int = 100

    def __post_init__(self) -> None:
        heads, kv_heads, size = self.shape
        owners = [row // self.rows for row in range(self.groups * self.rows)]
        owners += range(self.groups, self.groups + self.lone)
        self.common = [self.prefix * (a == b) for a, b in itertools.pairwise(owners)]
        self.lengths = [self.prefix + self.own] * len(owners)
        shared = torch.tensor(owners)[:, None] * self.prefix + torch.arange(self.prefix)
        own = torch.arange(len(owners) * self.own).view(len(owners), -1) + shared.max() + 1
        self.page_table = torch.cat([shared, own], 1).int().cuda()
        self.seq_lens = torch.tensor(self.lengths).int().cuda()
        slots = int(own.max()) + 1
        self.layers = layers_for(slots, kv_heads, size)
        noise = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        self.cache = noise(self.layers, 2, slots, 1, kv_heads, size)
        self.q = noise(len(owners), heads, size)
        self.scale = size**-0.5

    def ours(self, tiling: plan.Tiling) -> Callable[[], torch.Tensor]:
        spans = plan.shared_spans(self.common)
        table = torch.from_numpy(plan.table(range(len(self.q)), self.lengths, spans, tiling))
        rest = (self.page_table, self.seq_lens, table.cuda(), self.scale, tiling)

        def call() -> torch.Tensor:
            out = torch.empty_like(self.q)
            for k, v in self.cache:
                op.shared_attention(out, self.q, k, v, *rest)
            return out

        return call

    def stock(self) -> Callable[[], torch.Tensor]:
        from sgl_fa3 import flash_attn_with_kvcache, get_scheduler_metadata

        starts = torch.arange(len(self.q) + 1).int().cuda()
        both = {"cache_seqlens": self.seq_lens, "cu_seqlens_q": starts, "causal": True}
        schedule = get_scheduler_metadata(
            *(len(self.q), 1, max(self.lengths), *self.shape), page_size=1, **both
        )
        options = both | {"page_table": self.page_table, "scheduler_metadata": schedule}

        def call() -> torch.Tensor:
            for k, v in self.cache:
                out = flash_attn_with_kvcache(self.q, k, v, max_seqlen_q=1, num_splits=0, **options)
            return out

        return call


def measure() -> Report:
    if not torch.cuda.is_available():
        return Report(notes=["Shared attention is timed only on a GPU."])
    table = []
    for (model, shape), prefix, rows in itertools.product(SHAPES.items(), PREFIXES, ROWS):
        batch = Batch(shape, prefix, rows)
        calls = {"stock": batch.stock(), "ours": batch.ours(op.tiling_for(*shape, batch.q.device))}
        times = {f"{k} us": t.median / batch.layers for k, t in timing.on_gpu(calls).items()}
        error = (calls["ours"]() - calls["stock"]()).abs().max().item()
        table.append({"model": model, "prefix": prefix, "rows": rows, **times, "differ by": error})
    return Report({"Decode attention over a shared prefix, one layer": table})
