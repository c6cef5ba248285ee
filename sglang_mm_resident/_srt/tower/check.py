"""Start-up checks of a tower. They also compile every variant that serving uses."""

import torch

from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._srt.tower.layers import takes_our_attention
from sglang_mm_resident._switches import ATTENTION, TOWER
from sglang_mm_resident._vision.tower.forward import Forward
from sglang_mm_resident._vision.tower.graphs import Graphs
from sglang_mm_resident._vision.tower.layout import Frames, count_rows
from sglang_mm_resident._vision.tower.tables import build
from sglang_mm_resident.kernels import _frame_attention


def check_kernels(forward: Forward) -> None:
    selfcheck.check_samples(forward.samples, TOWER, forward.dtype, forward.device)
    if takes_our_attention(forward.parts.blocks[0].attention):
        selfcheck.check_samples(
            lambda draw: [_frame_attention.sample(draw, forward.heads, forward.size)],
            *(ATTENTION, forward.dtype, forward.device),
        )
    if forward.device.type == "cuda":  # SGLang's layers compile their own kernels at first use
        frames, patches = _sample(forward)
        forward(patches, build(forward.parts.tiling, frames, None, forward.device))


def checked_graphs(forward: Forward) -> Graphs:
    """A replay must follow tables other than those that it was captured with."""
    frames, patches = _sample(forward)
    with selfcheck.checking("vision tower's graph", TOWER):
        graphs = Graphs(forward)
        room = graphs.room_for(frames)
        assert room is not None
        tables = build(forward.parts.tiling, frames, room, forward.device)
        eager = forward(patches[tables.source], tables)
        for got, right in zip(graphs.run(patches, tables, room), eager, strict=True):
            # Dummy weights may overflow. Libraries may sum in another order on another stream.
            got, right = (x.nan_to_num(0, 0, 0) for x in (got, right))
            selfcheck.require_close("a replay", got, right, 0.05 * right.abs().max().item())
    return graphs


def _sample(forward: Forward) -> tuple[Frames, torch.Tensor]:
    merge = forward.parts.tiling.merge
    frames = ((2 * merge, 5 * merge), (3 * merge, merge))
    shape = (count_rows(frames), forward.patch_width)
    patches = torch.randn(shape, generator=selfcheck.generator(), device="cpu")
    return frames, patches.to(forward.device, forward.dtype)
