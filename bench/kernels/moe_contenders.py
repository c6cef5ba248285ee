"""MoE shapes and routings, and each SiLU-multiply + FP8 kernel as a call on the same inputs."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

import torch

from sglang_mm_resident.kernels._silu_fp8.launch import Chip, Settings, launch
from sglang_mm_resident.kernels._silu_fp8.spec import SMALLEST_PEAK, Spec, empty_outputs

from .mrope_contenders import vllm_mrope
from .timing import Call

GROUP_SIZE = 128
# Static figures are for this chip, whatever the machine has.
H100 = Chip(multiprocessors=132, warp_lanes=32)
UNTUNED = Settings(warps=4, stages=1, most_blocks=1)
OURS, OURS_PACKED, OURS_UNTUNED = "ours", "ours, packed UE8M0", "ours, untuned"
SGLANG, SGLANG_CUDA = "SGLang Triton", "SGLang CUDA"
VLLM, VLLM_UNTUNED, VLLM_CUDA = "vLLM Triton", "vLLM Triton, untuned", "vLLM CUDA"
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
        self.shape = shape
        size = (shape.experts, shape.capacity, 2 * shape.hidden)
        self.x = torch.randn(size, dtype=torch.bfloat16, device=device)
        self.counts = torch.zeros(shape.experts, dtype=torch.int32, device=device)
        self.codes, self.scales = empty_outputs(self.x, Spec())

    def route(self, mean: int, routing: str) -> None:
        self.counts.copy_(torch.tensor(self.shape.counts(mean, routing)))

    def ours(self, settings: Settings | None = None, scale_format: str = "fp32") -> Call:
        spec = Spec(scale_format=scale_format)
        scales = empty_outputs(self.x, spec)[1] if spec.packed else self.scales
        chip = H100 if self.x.is_meta else None
        tensors = (self.x, self.counts, self.codes, scales)
        return functools.partial(launch, *tensors, spec, settings, chip)

    def triton_contenders(self) -> dict[str, Call]:
        from sglang.kernels.ops.moe.ep_moe_kernels import silu_and_mul_masked_post_quant_fwd

        row_major = self.scales.new_empty(self.scales.shape)
        stock_arguments = (self.x, self.codes, row_major, GROUP_SIZE, self.counts)
        calls: dict[str, Call] = {
            OURS: self.ours(),
            OURS_PACKED: self.ours(scale_format="ue8m0_packed"),
            OURS_UNTUNED: self.ours(UNTUNED),
            SGLANG: functools.partial(silu_and_mul_masked_post_quant_fwd, *stock_arguments),
        }
        if vllm_moe():
            calls[VLLM] = functools.partial(self._vllm_triton, warps=1, stages=4)
            calls[VLLM_UNTUNED] = functools.partial(self._vllm_triton, warps=4, stages=1)
        return calls

    def cuda_contenders(self) -> dict[str, Call]:
        """What each server runs for plain SiLU on an NVIDIA GPU."""
        from sglang.kernels.ops.quantization.per_token_group_quant import per_token_group_quant

        tensors = (self.x, self.codes, self.scales)
        calls: dict[str, Call] = {
            SGLANG_CUDA: functools.partial(
                per_token_group_quant, *tensors, fuse_silu_and_mul=True, masked_m=self.counts
            )
        }
        if vllm_moe():
            wrapper = vllm_moe().persistent_masked_m_silu_mul_quant
            calls[VLLM_CUDA] = functools.partial(wrapper, self.x, self.counts)
        return calls

    def _vllm_triton(self, warps: int, stages: int) -> None:
        """Its wrapper would pick the CUDA kernel on NVIDIA, and has no untuned settings."""
        tensors = (self.x, self.codes, self.scales, self.counts)
        grid = (self.shape.experts * self.shape.hidden // GROUP_SIZE,)
        vllm_moe()._silu_mul_fp8_quant_deep_gemm[grid](
            *tensors,
            self.shape.hidden,
            GROUP_SIZE,
            *(stride for tensor in tensors for stride in tensor.stride()),
            eps=SMALLEST_PEAK,
            fp8_min=-448.0,
            fp8_max=448.0,
            ceil_ue8m0=False,
            clamp_limit=None,
            BLOCK=GROUP_SIZE,
            NUM_STAGES=stages,
            num_warps=warps,
        )


@functools.cache
def vllm_moe() -> Any:
    """vLLM's module, or None if vLLM is not installed."""
    # Importing vLLM without a GPU takes care, which `vllm_mrope` has taken.
    name = "vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe"
    return vllm_mrope() and importlib.import_module(name)
