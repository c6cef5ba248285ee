"""What a launch needs to know about its GPU."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Chip:
    multiprocessors: int
    warp_lanes: int
    amd: bool = False


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return Chip(multiprocessors=1, warp_lanes=32)
    gpu = torch.cuda.get_device_properties(device)
    return Chip(gpu.multi_processor_count, gpu.warp_size, amd=torch.version.hip is not None)
