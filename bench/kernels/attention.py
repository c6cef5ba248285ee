"""Our attention for a model's step and for a tower's frame, beside SGLang's."""

import itertools
from collections.abc import Callable
from functools import partial

import torch

from sglang_mm_resident.kernels._chip import chip_of
from sglang_mm_resident.kernels._frame_attention import frame_attention
from sglang_mm_resident.kernels._step_attention import op, plan, tiles
from sglang_mm_resident.kernels._step_attention.step import NO_PLAN, Step

from . import timing
from .report import Report

# Query heads, KV heads and their size.
SHAPES = {"Qwen3-VL-8B": (32, 8, 128), "Qwen2.5-VL-7B": (28, 4, 128), "Qwen3.5-9B": (16, 4, 256)}
_CACHE_BYTES, _MOST_LAYERS = 128 * 2**20, 16
_PREFIXES, _OWN_KEYS = (1200, 3800, 11_600), 100
Rows = list[tuple[int, int]]  # each one's keys, and how many of them are new
_STREAMS = [(930 + 8 * row, 1) for row in range(32)]
STEPS: dict[str, Rows] = {
    "1 row": _STREAMS[:1],
    "32 rows": _STREAMS,
    "128 rows": 4 * _STREAMS,
    "32 rows and one of 128,000 keys": [*_STREAMS, (128_000, 1)],
    **{f"32 rows and {n} tokens": [(464 + n // 2, n), *_STREAMS] for n in (128, 224, 640)},
    "32 rows and 128 tokens after 32,000": [(32_128, 128), *_STREAMS],
    "a prompt of 8,192": [(8192, 8192)],
}


class Layers:
    """Enough that none finds its keys in L2. The rows' first `shared` keys are the same."""

    def __init__(self, shape: tuple[int, int, int], rows: Rows, shared: int = 0) -> None:
        device, self.shape, self.shared = torch.device("cuda"), shape, shared
        heads, kv_heads, size = shape
        self.lengths, self.new = torch.tensor(rows, dtype=torch.int32, device=device).T.contiguous()
        keys, tokens = map(sum, zip(*rows, strict=True))
        slots = torch.arange(keys, dtype=torch.int32, device=device).split(self.lengths.tolist())
        self.slots = torch.nn.utils.rnn.pad_sequence(list(slots), batch_first=True)
        self.slots[:, :shared] = self.slots[0, :shared].clone()
        layer_bytes = 4 * (keys - shared * (len(rows) - 1)) * kv_heads * size
        count = min(-(-_CACHE_BYTES // layer_bytes) + 1, _MOST_LAYERS)
        self.q = torch.randn(tokens, heads, size, dtype=torch.bfloat16, device=device)
        self.cache = self.q.new_empty(count, 2, keys, 1, kv_heads, size).normal_()

    def ours(self) -> Callable[[], torch.Tensor]:
        (rows, keys), device = self.slots.shape, self.q.device
        tiling = op.tiling_for(*self.shape, chip_of(device))
        table = plan.table(range(rows), plan.shared_spans([self.shared] * (rows - 1)), tiling)
        step = Step.blank(tiling, torch.from_numpy(table).to(device), 1, rows, len(self.q), keys)
        given = torch.arange(rows, device=device), self.lengths, self.new
        step.load(self.slots, *given, 0 if self.shared else NO_PLAN)
        tiles.cut(step)

        def call() -> torch.Tensor:
            out = torch.empty_like(self.q)
            for k, v in self.cache:
                op.step_attention(out, self.q, k, v, step, tiling.head_size**-0.5)
            return out

        return call

    def stock(self) -> Callable[[], torch.Tensor]:
        from sgl_fa3 import flash_attn_with_kvcache, get_scheduler_metadata

        starts = torch.nn.functional.pad(self.new.cumsum(0, dtype=torch.int32), (1, 0))
        rows = {"cache_seqlens": self.lengths, "cu_seqlens_q": starts, "causal": True}
        options = {"page_table": self.slots, "max_seqlen_q": int(self.new.max()), "num_splits": 0}
        if options["max_seqlen_q"] == 1:  # SGLang plans a decode step once, for all its layers
            sizes = len(self.new), 1, self.slots.shape[1], self.q.shape[1], *self.cache.shape[-2:]
            options["scheduler_metadata"] = get_scheduler_metadata(*sizes, page_size=1, **rows)

        def call() -> torch.Tensor:
            for k, v in self.cache:
                out = flash_attn_with_kvcache(self.q, k, v, **rows, **options)
            return out

        return call


def _frame_calls(patches: int, size: int) -> dict[str, timing.Call]:
    from sglang.kernels.ops.attention.prefill_attention import context_attention_fwd

    qkv = torch.randn(patches, 3, 16, size, dtype=torch.bfloat16, device="cuda")
    bounds = qkv.new_tensor([0, patches], dtype=torch.int32)
    q, k, v = qkv.movedim(1, 0).contiguous()
    given = q, k, v, torch.empty_like(q), bounds, bounds.diff(), patches
    stock = partial(context_attention_fwd, *given, is_causal=False)
    return {"ours": partial(frame_attention, qkv, bounds), "triton_attn": stock}


def _compare(report: Report, title: str, case: str, layers: Layers) -> None:
    calls = {"ours": layers.ours(), "FlashAttention 3": layers.stock()}
    torch.testing.assert_close(*(call() for call in calls.values()), rtol=0.02, atol=0.02)
    times = {name: each / len(layers.cache) for name, each in timing.on_gpu(calls).items()}
    report.add(title, case, times)


def measure(report: Report) -> None:
    for (model, shape), (name, rows) in itertools.product(SHAPES.items(), STEPS.items()):
        _compare(report, "A step's attention, us a layer", f"{model}, {name}", Layers(shape, rows))
    for patches, size in itertools.product((3520, 15_184), (64, 72, 80)):
        times = timing.on_gpu(_frame_calls(patches, size))
        report.add("A frame's attention, us a block", f"{patches} patches, heads of {size}", times)


def measure_shared(report: Report) -> None:
    for (model, shape), prefix, rows in itertools.product(SHAPES.items(), _PREFIXES, (8, 32)):
        layers = Layers(shape, [(prefix + _OWN_KEYS, 1)] * rows, prefix)
        case = f"{model}, {rows} rows behind {prefix} keys"
        _compare(report, "Decoding behind a shared prefix, us a layer", case, layers)
