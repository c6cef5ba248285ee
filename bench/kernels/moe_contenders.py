"""MoE shapes and routings, and each SiLU-multiply + FP8 kernel as a call on the same inputs."""

import functools
from dataclasses import dataclass

import torch

from sglang_mm_resident.kernels._silu_fp8.launch import Settings, launch
from sglang_mm_resident.kernels._silu_fp8.spec import Quantisation, empty_outputs

from .timing import Call

GROUP_SIZE = 128
OURS = "ours"
SGLANG, SGLANG_CUDA = "SGLang Triton", "SGLang CUDA"
# Both can size their grids from the rows to expect. Our server always tells ours; stock tells its
# own only with MXFP8 on Blackwell.
OURS_TOLD, SGLANG_CUDA_TOLD = "ours, told the mean", "SGLang CUDA, told the mean"
EVEN, SKEWED = "even", "skewed"


@dataclass(frozen=True)
class Shape:
    name: str
    experts: int
    capacity: int
    hidden: int

    def counts(self, mean: int, routing: str) -> list[int]:
        """Skewed routing puts the same total on as few experts as can hold it."""
        if routing == EVEN:
            return [mean] * self.experts
        total = mean * self.experts
        return [min(max(total - e * self.capacity, 0), self.capacity) for e in range(self.experts)]

    def bytes_moved(self, mean: int) -> float:
        """Two bf16 values in and one code out an element, and an fp32 scale a group."""
        return mean * self.experts * self.hidden * (5 + 4 / GROUP_SIZE)


WIDE = Shape("E=256 T=2048 H=7168", 256, 2048, 7168)
QWEN3 = Shape("Qwen3-30B-A3B (E=128 T=2048 H=768)", 128, 2048, 768)
SHAPES = (WIDE, QWEN3)


class Inputs:
    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.mean = shape, 0
        size = (shape.experts, shape.capacity, 2 * shape.hidden)
        self.x = torch.randn(size, dtype=torch.bfloat16, device=device)
        self.counts = torch.zeros(shape.experts, dtype=torch.int32, device=device)
        self.codes, self.scales = empty_outputs(self.x, Quantisation())

    def route(self, mean: int, routing: str) -> None:
        self.mean = mean
        self.counts.copy_(torch.tensor(self.shape.counts(mean, routing)))

    def ours(self, settings: Settings | None = None, told: bool = False) -> Call:
        tensors = (self.x, self.counts, self.codes, self.scales)
        rows = self.mean * self.shape.experts if told else 0
        return functools.partial(launch, *tensors, Quantisation(), settings, expected_rows=rows)

    def contenders(self) -> dict[str, Call]:
        """For plain SiLU on NVIDIA, a stock server runs the CUDA kernel."""
        from sglang.kernels.ops.moe.ep_moe_kernels import silu_and_mul_masked_post_quant_fwd
        from sglang.kernels.ops.quantization.per_token_group_quant import per_token_group_quant

        # This one writes row-major scales. Their transpose for DeepGEMM is not timed.
        row_major = self.scales.new_empty(self.scales.shape)
        triton_arguments = (self.x, self.codes, row_major, GROUP_SIZE, self.counts)
        tensors = (self.x, self.codes, self.scales)
        cuda = functools.partial(
            per_token_group_quant, *tensors, fuse_silu_and_mul=True, masked_m=self.counts
        )
        return {
            OURS: self.ours(),
            OURS_TOLD: self.ours(told=True),
            SGLANG: functools.partial(silu_and_mul_masked_post_quant_fwd, *triton_arguments),
            SGLANG_CUDA: cuda,
            SGLANG_CUDA_TOLD: functools.partial(cuda, expected_m=self.mean),
        }
