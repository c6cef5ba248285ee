"""Start-up checks of the tower's kernels. They also compile every variant that serving uses."""

import torch

from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._srt.tower.encoder import Encoder
from sglang_mm_resident._srt.tower.graphs import Graphs
from sglang_mm_resident._srt.tower.mlp import Fused
from sglang_mm_resident._state import grid_tables
from sglang_mm_resident._state.frame_layout import Frames, count_rows
from sglang_mm_resident._switches import TOWER
from sglang_mm_resident.kernels._add_norm.op import add_norm
from sglang_mm_resident.kernels._add_norm.twin import add_norm_twin
from sglang_mm_resident.kernels._linear_activation.op import linear_activation
from sglang_mm_resident.kernels._linear_activation.twin import linear_activation_twin
from sglang_mm_resident.kernels._vision_rotary.op import vision_rotary
from sglang_mm_resident.kernels._vision_rotary.twin import vision_rotary_twin
from sglang_mm_resident.kernels._window_attention.op import window_attention
from sglang_mm_resident.kernels._window_attention.twin import window_attention_twin

_ROWS = 5
_FP32_ERROR = 2e-5


def check_kernels(encoder: Encoder) -> None:
    device, dtype = encoder.tower.device, encoder.tower.dtype
    generator = selfcheck.generator()

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(dtype)

    def on_device(*tensors: torch.Tensor | None) -> list:
        return [x if x is None else x.to(device, copy=True) for x in tensors]

    longest = encoder.geometry.window_rows
    rows, half = _ROWS + longest, encoder.head_size // 2
    qkv, angles = normal(rows, 3, encoder.heads, 2 * half), normal(rows, half).float()
    cos_sin = torch.stack((angles.cos(), angles.sin()), dim=1)

    if encoder.family.windowed:
        with selfcheck.checking("window attention", TOWER):
            bounds = torch.tensor([0, _ROWS, _ROWS, rows], dtype=torch.int32, device="cpu")
            got = window_attention(*on_device(qkv, cos_sin, bounds), longest)
            # The kernel rounds the softmax's weights to the dtype, as flash attention does.
            error = _FP32_ERROR + 2 * torch.finfo(dtype).eps
            right = window_attention_twin(qkv, cos_sin, bounds)
            selfcheck.require_close("the result", got, right, error)

    with selfcheck.checking("vision rotary", TOWER):
        got, table = on_device(qkv, cos_sin)
        vision_rotary(got, table)
        vision_rotary_twin(qkv, cos_sin)
        selfcheck.require_close("qkv", got, qkv, _FP32_ERROR)

    norm = encoder.tower.blocks[0].norm1
    width = len(norm.weight)
    weight = normal(width).to(norm.weight.dtype)
    bias = normal(width).to(weight.dtype) if isinstance(norm, torch.nn.LayerNorm) else None
    with selfcheck.checking("add and norm", TOWER):
        for update in (None, normal(_ROWS, width)):
            residual = normal(_ROWS, width) + 1
            moved = on_device(residual, update, weight, bias)
            got, right = add_norm(*moved, 0.1), add_norm_twin(residual, update, weight, bias, 0.1)
            selfcheck.require_close("the norm", got, right, _FP32_ERROR)
            selfcheck.require_close("the sum", moved[0], residual, _FP32_ERROR)

    # Blocks may differ, if only some are quantised.
    for fused in [each for each in encoder.mlps if isinstance(each, Fused)][:1]:
        outputs, inputs = fused.first.weight.shape
        given = normal(_ROWS, inputs), normal(outputs, inputs) / inputs**0.5, normal(outputs)
        with selfcheck.checking("linear and activation", TOWER):
            got = linear_activation(*on_device(*given), fused.gated)
            right = linear_activation_twin(*given, fused.gated)
            selfcheck.require_close("the result", got, right, 10 * _FP32_ERROR)


def warm(encoder: Encoder) -> None:
    """SGLang's layers compile their own kernels at first use."""
    frames, patches = _sample(encoder)
    encoder(patches, grid_tables.build(encoder.geometry, frames, None, patches.device))


def checked_graphs(encoder: Encoder) -> Graphs:
    """A replay must follow tables other than those that it was captured with."""
    frames, patches = _sample(encoder)
    with selfcheck.checking("vision tower's graph", TOWER):
        graphs = Graphs(encoder)
        room = graphs.room_for(frames)
        assert room is not None
        tables = grid_tables.build(encoder.geometry, frames, room, patches.device)
        eager = encoder(patches[tables.source], tables._replace(longest_frame=room.rows))
        for got, right in zip(graphs.run(patches, tables, room), eager, strict=True):
            # Dummy weights may overflow. Libraries may sum in another order on another stream.
            got, right = (x.nan_to_num(0, 0, 0) for x in (got, right))
            selfcheck.require_close("a replay", got, right, 0.05 * right.abs().max().item())
    return graphs


def _sample(encoder: Encoder) -> tuple[Frames, torch.Tensor]:
    merge, tower = encoder.geometry.merge, encoder.tower
    frames = ((2 * merge, 5 * merge), (3 * merge, merge))
    shape = (count_rows(frames), encoder.patch_width)
    patches = torch.randn(shape, generator=selfcheck.generator(), device="cpu")
    return frames, patches.to(tower.device, tower.dtype)
