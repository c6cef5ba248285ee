"""A plain-torch platform, so that SGLang's GPU wheel serves on any CPU."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt import platforms
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._switches import CPU_PLATFORM

_DEFAULTS = {
    "mm_attention_backend": "sdpa",
    "disaggregation_decode_retraction_backup": "cpu_tensor",  # the other registers CUDA memory
    # Stock would size both of these from most of the machine's memory.
    "max_total_tokens": 8192,
    "max_running_requests": 256,
}


def _never_pinned(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return factory(*args, **kwargs)

    return create


def _add_shared_expert(
    x: torch.Tensor, gate: torch.Tensor, shared: torch.Tensor, routed: torch.Tensor
) -> None:
    routed += torch.sigmoid(x @ gate)[:, None] * shared


def _sample_with_seeds(
    logprobs: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """SGLang's own needs Intel's build. Here too, a draw depends on its seed and position alone."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    draws = (np.random.default_rng([seed % 2**64, position]) for seed, position in keys)
    noise = np.stack([draw.gumbel(size=logprobs.shape[1]) for draw in draws])
    return (logprobs + torch.from_numpy(noise)).argmax(1, keepdim=True)


class TorchCpuPlatform(CpuDeviceMixin, SRTPlatform):
    # The in-tree CPU value would select Intel's kernels, which the wheel does not ship.
    _enum = PlatformEnum.OOT

    def __init__(self) -> None:
        super().__init__()
        # SGLang pins video frames without asking the platform, which raises where there is no GPU.
        torch.Tensor.pin_memory = lambda tensor, *_: tensor  # type: ignore[method-assign]
        torch.cuda.synchronize = lambda device=None: None  # as does its wait before it sleeps

    def apply_server_args_defaults(self, server_args: Any) -> None:
        for name, value in _DEFAULTS.items():
            if getattr(server_args, name) is None:
                setattr(server_args, name, value)
        if server_args.attention_backend in (None, "intel_amx"):
            server_args.attention_backend = self.get_default_attention_backend()
        server_args.sleep_on_idle = True  # or an idle scheduler would keep a core from the rest
        if server_args.dtype == "auto":
            server_args.dtype = "float32"
        if server_args.dtype == "float32":  # or linear attention would round its last inputs
            os.environ.setdefault("SGLANG_MAMBA_CONV_DTYPE", "float32")

    def post_load_model(self, model: torch.nn.Module) -> None:
        """Fill the gaps that SGLang leaves off the GPU. Their modules import this one."""
        from sglang.srt.distributed import parallel_state
        from sglang.srt.layers import sampler
        from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
        from sglang.srt.layers.dp_attention import is_dp_attention_enabled
        from sglang.srt.runtime_context import get_disagg

        sampler.multinomial_with_seed = _sample_with_seeds
        # DP attention and LoRA ask for pinned memory too.
        for name in ("tensor", "empty", "zeros"):
            setattr(torch, name, _never_pinned(getattr(torch, name)))
        if is_dp_attention_enabled():
            # Its gather and scatter would use ops that are registered for accelerators only.
            parallel_state._is_cpu = True
            # It pads a batch with rows of this length.
            TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _: 1
        if get_disagg().disaggregation_mode == "prefill":
            from sglang.srt.disaggregation.mooncake.conn import MooncakeKVSender

            MooncakeKVSender.supports_host_tensor_indices = False  # that path needs CUDA events
        if any(type(layer).__name__ == "Qwen3_5GatedDeltaNet" for layer in model.modules()):
            from sglang.srt.models import qwen2_moe

            from sglang_mm_resident._srt.front import cpu_linear_attention

            cpu_linear_attention.install()
            qwen2_moe.fused_gate_sigmoid_mul_add = _add_shared_expert

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def get_torch_profiler_activity_str(self) -> str:
        return "CPU"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.CPU

    def get_compile_backend(self, mode: str | None = None) -> str:
        return "eager"

    def is_pin_memory_available(self, device: torch.device | str | None = None) -> bool:
        return False


def adopt_late() -> None:
    """`Engine(device="cpu")` names its device after SGLang has chosen a platform, on import."""
    chosen = platforms.current_platform
    if chosen.is_out_of_tree() or chosen.is_cpu():
        return
    if type(chosen) is not SRTPlatform:
        raise LaunchError(
            "SGLang has already chosen this machine's accelerator. To run on the CPU, set "
            f"SGLANG_PLATFORM={CPU_PLATFORM} before importing it."
        )
    os.environ["SGLANG_PLATFORM"] = CPU_PLATFORM  # for the workers
    chosen.__class__ = TorchCpuPlatform  # SGLang's modules hold this very object
    TorchCpuPlatform.__init__(chosen)
