"""Sends uint8 frames to the device in one copy that the host does not wait for."""

from collections.abc import Sequence

import torch


def upload(frames: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    sizes = [part.numel() for part in frames]
    # A fresh buffer each time: torch's pinned allocator reuses it only after the copy has run.
    staged = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type != "cpu")
    for part, place in zip(frames, staged.split(sizes), strict=True):
        place.numpy()[:] = part.numpy().reshape(-1)  # torch would wake its thread pool to copy
    sent = staged.to(device, non_blocking=True).split(sizes)
    return [place.view(part.shape) for part, place in zip(frames, sent, strict=True)]
