"""What a launch needs to know about its GPU."""

import functools
from dataclasses import dataclass

import torch

from sglang_mm_resident.kernels._backend import INTERPRETING


@dataclass(frozen=True)
class Chip:
    multiprocessors: int
    warp_lanes: int
    amd: bool = False
    # Programmatic dependent launch, on NVIDIA since Hopper: a kernel may start before the last
    # one has ended, and then waits for it before touching memory.
    early_launch: bool = False
    capability: int = 90

    @property
    def has_e4m3(self) -> bool:
        return self.capability >= 89

    @property
    def has_large_shared_memory(self) -> bool:
        """228 KiB a multiprocessor. An A100 has 164, and an L4 or an RTX card 100."""
        return 90 <= self.capability < 110


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda" or INTERPRETING:
        return Chip(multiprocessors=1, warp_lanes=32)
    gpu, amd = torch.cuda.get_device_properties(device), torch.version.hip is not None
    early_launch, capability = not amd and gpu.major >= 9, 10 * gpu.major + gpu.minor
    return Chip(gpu.multi_processor_count, gpu.warp_size, amd, early_launch, capability)
