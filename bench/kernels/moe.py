"""Our SiLU-multiply + FP8 kernels beside SGLang's, in both of its MoE runners."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial

import torch

from sglang_mm_resident.kernels._chip import chip_of
from sglang_mm_resident.kernels._silu_fp8 import launch, routed
from sglang_mm_resident.kernels._silu_fp8.spec import Quantisation, empty_outputs

from ..errors import note
from . import timing
from .report import Report
from .timing import Call

_GROUP, _CAPACITY = 128, 2048
MASKED = ((256, 7168), (128, 768))  # experts, and their width
# Mean tokens an expert, and whether they all go to the fewest experts.
_LOADS = ((4, False), (32, False), (256, False), (2048, False), (32, True))
_TUNING_LOADS = ((4, True), (32, False), (512, False))
# Experts, their width, and whether SGLang's tuning for an H200 sorts and pads their rows.
_ROUTED = {"Qwen3-VL-30B-A3B": (128, 768, False), "Qwen3.5-35B-A3B": (256, 512, True)}
_TOP_K, _BLOCK_BY_TOKENS = 8, {32: 16, 2048: 64}
# The most of its best peer's time that ours may take. Not told how many rows to expect, one grid
# must serve every size, and none does so within 3%.
_TOLD, _UNTOLD, _UNDER_SKEW, _OF_TWO_LAUNCHES = 1.03, 1.08, 1 / 9, 0.7


class Masked:
    def __init__(self, experts: int, hidden: int, device: str = "cuda") -> None:
        self.x = torch.randn(experts, _CAPACITY, 2 * hidden, dtype=torch.bfloat16, device=device)
        self.outputs = empty_outputs(self.x, Quantisation())

    def counts(self, mean: int, skewed: bool) -> torch.Tensor:
        experts = torch.arange(len(self.x), dtype=torch.int32, device=self.x.device)
        crowded = (mean * len(experts) - experts * _CAPACITY).clamp(0, _CAPACITY)
        return crowded if skewed else torch.full_like(experts, mean)

    def ours(
        self, counts: torch.Tensor, mean: int, settings: launch.Settings | None = None
    ) -> Call:
        given = self.x, counts, *self.outputs, Quantisation(), settings
        return partial(launch.launch, *given, expected_rows=mean * len(counts))

    def calls(self, mean: int, skewed: bool) -> dict[str, Call]:
        """A stock server runs the CUDA kernel, and tells it the mean only on Blackwell."""
        from sglang.kernels.ops.moe.ep_moe_kernels import silu_and_mul_masked_post_quant_fwd
        from sglang.kernels.ops.quantization.per_token_group_quant import per_token_group_quant

        (codes, scales), counts = self.outputs, self.counts(mean, skewed)
        cuda = partial(
            per_token_group_quant, self.x, codes, scales, fuse_silu_and_mul=True, masked_m=counts
        )
        # This one writes row-major scales. Their transpose for DeepGEMM is not timed.
        triton = self.x, codes, scales.new_empty(scales.shape), _GROUP, counts
        return {
            "ours": self.ours(counts, mean),
            "SGLang CUDA": cuda,
            "SGLang CUDA, told": partial(cuda, expected_m=mean),
            "SGLang Triton": partial(silu_and_mul_masked_post_quant_fwd, *triton),
            "ours, untold": self.ours(counts, 0),
        }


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


def routed_calls(experts: int, width: int, padded: bool, tokens: int) -> dict[str, Call]:
    """On the first product's output, under even random routing."""
    from sglang.kernels.ops.activation.activation import silu_and_mul
    from sglang.kernels.ops.quantization.per_token_group_quant import per_token_group_quant

    ids = torch.rand(tokens, experts, device="cuda").topk(_TOP_K).indices.int()
    routing, rows, block = routed.Routing(), ids.numel(), _BLOCK_BY_TOKENS[tokens]
    if padded:
        sources, owners, length = sort_by_expert(ids, block, experts)
        routing, rows = routed.Routing(owners, block, sources, length, rows), len(sources)
    x = torch.randn(rows, 2 * width, dtype=torch.bfloat16, device="cuda")
    between, outputs = x.new_empty(rows, width), routed.empty_outputs(x, _GROUP)
    names = "sorted_token_ids", "num_tokens_post_padded", "num_valid_tokens"
    live = dict(zip(names, routing[2:], strict=True))

    def stock() -> None:
        silu_and_mul(x, between, *routing[:2], **live)
        per_token_group_quant(between, *outputs, _GROUP, **live)

    return {"ours": partial(routed.launch, x, routing, *outputs), "SGLang, two launches": stock}


def measure(report: Report) -> None:
    if not _has_nvidia_fp8():
        return report.notes.append("SiLU + FP8 is not timed: its peers need NVIDIA's e4m3.")
    for (name, model), tokens in itertools.product(_ROUTED.items(), _BLOCK_BY_TOKENS):
        times = timing.on_gpu(routed_calls(*model, tokens))
        report.add("SiLU + FP8, routed, us", f"{name}, {tokens} tokens", times, _OF_TWO_LAUNCHES)
    for experts, hidden in _that_fit():
        inputs = Masked(experts, hidden)
        for mean, skewed in _LOADS:
            case = f"E={experts} H={hidden}, {mean} tokens an expert" + ", skewed" * skewed
            times = timing.on_gpu(inputs.calls(mean, skewed))
            untold = {
                name: times[name] for name in ("ours, untold", "SGLang CUDA", "SGLang Triton")
            }
            del times["ours, untold"]
            report.add("SiLU + FP8, masked, us", case, times, _TOLD)
            report.add("SiLU + FP8, masked, not told the mean, us", case, untold, _UNTOLD)
            if skewed and (experts, hidden) == MASKED[0]:
                del untold["SGLang Triton"]
                report.add("SiLU + FP8, beside a stock server's, us", case, untold, _UNDER_SKEW)
        del inputs


def tune() -> tuple[str, dict[str, dict[str, int]]]:
    shapes = _that_fit() if _has_nvidia_fp8() else ()
    best = {launch.table_key(h, _GROUP): asdict(best_settings(Masked(e, h))) for e, h in shapes}
    return launch.TABLE_NAME, best


def best_settings(inputs: Masked) -> launch.Settings:
    choices = itertools.product((2, 3, 4), (1, 2, 3, 4), (8, 12, 16, 32))
    candidates, cases = [launch.Settings(1, *choice) for choice in choices], []
    for (mean, skewed), told in itertools.product(_TUNING_LOADS, (False, True)):
        counts = inputs.counts(mean, skewed)
        cases.append({each: inputs.ours(counts, mean * told, each) for each in candidates})
    return timing.fastest(cases)


def _has_nvidia_fp8() -> bool:
    chip = chip_of(torch.device("cuda"))
    return chip.has_e4m3 and not chip.amd


def _that_fit() -> Iterator[tuple[int, int]]:
    for experts, hidden in MASKED:
        torch.cuda.empty_cache()
        if (needed := 7.5 * experts * _CAPACITY * hidden) < torch.cuda.mem_get_info()[0]:
            yield experts, hidden
        else:
            note(f"E={experts} H={hidden} is left out: it needs {needed / 2**30:.0f} GiB free.")
