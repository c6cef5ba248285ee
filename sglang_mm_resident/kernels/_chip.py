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


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda" or INTERPRETING:
        return Chip(multiprocessors=1, warp_lanes=32)
    gpu, amd = torch.cuda.get_device_properties(device), torch.version.hip is not None
    return Chip(gpu.multi_processor_count, gpu.warp_size, amd, not amd and gpu.major >= 9)
