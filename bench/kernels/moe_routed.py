"""Our one launch beside the two that SGLang's Triton MoE runner has between its products."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from sglang_mm_resident.kernels._silu_fp8 import routed

from ..targets import Target
from . import timing
from .report import Report

GROUP_SIZE = 128
# Tokens, and the block to which SGLang's tuning for an H200 pads sorted rows.
TOKENS = {32: 16, 2048: 64}
OF_STOCK = 0.7


@dataclass(frozen=True)
class Experts:
    name: str
    count: int
    top_k: int
    width: int
    # Whether SGLang's tuning for an H200 sorts and pads the rows, for a TMA product.
    by_expert: bool


MODELS = (
    Experts("Qwen3-VL-30B-A3B", 128, 8, 768, by_expert=False),
    Experts("Qwen3.5-35B-A3B", 256, 8, 512, by_expert=True),
)


def sort_by_expert(ids: torch.Tensor, block: int, experts: int) -> tuple[torch.Tensor, ...]:
    """As SGLang's `moe_align_block_size`, on any device: sources, each block's expert, length."""
    flat, sources, owners = ids.flatten().cpu(), [], []
    for expert in range(-1, experts):
        rows = (flat == expert).nonzero().flatten().tolist()
        sources += rows + [len(flat)] * (-len(rows) % block)
        owners += [expert] * -(-len(rows) // block)
    length = len(sources)
    sources += [len(flat)] * (len(flat) + min(len(flat), experts + 1) * (block - 1) - length)
    owners += [-1] * (-(-len(sources) // block) - len(owners))
    return tuple(torch.tensor(x, device=ids.device).int() for x in (sources, owners, [length]))


class Rows:
    """The first product's output, under even random routing."""

    def __init__(self, model: Experts, tokens: int, device: str = "cuda") -> None:
        ids = torch.rand(tokens, model.count, device=device).topk(model.top_k).indices
        self.routing, rows = routed.Routing(), ids.numel()
        if model.by_expert:
            sources, experts, length = sort_by_expert(ids, TOKENS[tokens], model.count)
            self.routing = routed.Routing(experts, TOKENS[tokens], sources, length, rows)
            rows = len(sources)
        self.x = torch.randn(rows, 2 * model.width, dtype=torch.bfloat16, device=device)
        self.outputs = routed.empty_outputs(self.x, GROUP_SIZE)

    def ours(self, tile: routed.Tile = routed.TILE) -> timing.Call:
        return functools.partial(routed.launch, self.x, self.routing, *self.outputs, tile)

    def stock(self) -> timing.Call:
        from sglang.kernels.ops.activation.activation import silu_and_mul
        from sglang.kernels.ops.quantization.per_token_group_quant import per_token_group_quant

        experts, block, sources, length, padding = self.routing
        between = torch.empty_like(self.outputs[0], dtype=self.x.dtype)
        live = {
            "sorted_token_ids": sources,
            "num_tokens_post_padded": length,
            "num_valid_tokens": padding,
        }

        def call() -> None:
            silu_and_mul(self.x, between, experts, block, **live)
            per_token_group_quant(between, *self.outputs, GROUP_SIZE, **live)

        return call


def time_on_gpu(report: Report, models: Iterable[Experts] = MODELS) -> None:
    title = f"SiLU + FP8 in the Triton runner on {torch.cuda.get_device_name()}, bf16: graph replay"
    table = report.tables[title] = []
    for model in models:
        for tokens in TOKENS:
            rows = Rows(model, tokens)
            times = timing.on_gpu({"ours": rows.ours(), "SGLang, two launches": rows.stock()})
            ours, stock = times.values()
            moved = tokens * model.top_k * model.width * (5 + 4 / GROUP_SIZE)
            for name, each in times.items():
                row = {"shape": model.name, "tokens": tokens, "kernel": name}
                row |= timing.gpu_columns(each, moved)
                table.append(row | {"time / SGLang's": each.median / stock.median})
            label = f"SiLU + FP8, {model.name}, {tokens} tokens, ours / SGLang's two launches"
            report.targets.append(Target(label, ours.median / stock.median, OF_STOCK))
