"""Start-up checks of the tower's kernels. They also compile every variant that serving uses."""

from typing import Any

import torch

from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._srt.tower.encoder import Encoder
from sglang_mm_resident._srt.tower.graphs import Graphs
from sglang_mm_resident._srt.tower.merger import norm_of
from sglang_mm_resident._srt.tower.mlp import Fused
from sglang_mm_resident._state import grid_tables
from sglang_mm_resident._state.frame_layout import Frames, count_rows
from sglang_mm_resident._switches import TOWER
from sglang_mm_resident.kernels._add_blend.op import add_blend
from sglang_mm_resident.kernels._add_blend.twin import add_blend_twin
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


class _Inputs:
    """Random tensors on the CPU, in the tower's dtype."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._generator = encoder, selfcheck.generator()

    def normal(self, *shape: int) -> torch.Tensor:
        drawn = torch.randn(shape, generator=self._generator, device="cpu")
        return drawn.to(self._encoder.tower.dtype)

    def packed(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        heads, size = self._encoder.heads, self._encoder.head_size
        angles = self.normal(rows, size // 2).float()
        return self.normal(rows, 3, heads, size), torch.stack((angles.cos(), angles.sin()), dim=1)

    def on_device(self, arguments: tuple[Any, ...]) -> list[Any]:
        device = self._encoder.tower.device
        return [x.to(device, copy=True) if torch.is_tensor(x) else x for x in arguments]


def check_kernels(encoder: Encoder) -> None:
    inputs = _Inputs(encoder)
    _check_rotary(inputs)
    mergers = encoder.tower.merger, *encoder.family.deepstack.values()
    norms = encoder.tower.blocks[0].norm1, *map(norm_of, mergers)
    for norm in {(type(each), len(each.weight)): each for each in norms}.values():
        _check_norm(inputs, norm)
    if encoder.geometry.learned_side:
        _check_blend(inputs, len(norms[0].weight))
    if encoder.family.windowed:
        _check_windows(inputs, encoder.geometry.window_rows)
    if fused := next((each for each, _ in encoder.mlps if isinstance(each, Fused)), None):
        _check_activation(inputs, fused)


def _check_rotary(inputs: _Inputs) -> None:
    with selfcheck.checking("vision rotary", TOWER):
        given = inputs.packed(_ROWS)
        moved = inputs.on_device(given)
        vision_rotary(*moved)
        vision_rotary_twin(*given)
        selfcheck.require_close("qkv", moved[0], given[0], _FP32_ERROR)


def _check_norm(inputs: _Inputs, norm: Any) -> None:
    width = len(norm.weight)
    weight, bias = (inputs.normal(width).to(norm.weight.dtype) for _ in range(2))
    centres = isinstance(norm, torch.nn.LayerNorm)
    with selfcheck.checking("add and norm", TOWER):
        added = inputs.normal(_ROWS, width), inputs.normal(width).float()
        for update, offset in ((None, None), (added[0], None), (None, added[1])):
            x = inputs.normal(_ROWS, width) + 1
            given = x, update, weight, bias if centres else None, 0.1, offset
            moved = inputs.on_device(given)
            selfcheck.require_close(
                "the norm", add_norm(*moved), add_norm_twin(*given), _FP32_ERROR
            )
            selfcheck.require_close("the sum", moved[0], given[0], _FP32_ERROR)


def _check_blend(inputs: _Inputs, width: int) -> None:
    picks = torch.arange(4 * _ROWS, dtype=torch.int32, device="cpu").view(-1, 4) % 7
    given = inputs.normal(_ROWS, width), inputs.normal(7, width), picks
    shares = inputs.normal(_ROWS, 4).float()
    with selfcheck.checking("position embedding", TOWER):
        moved = inputs.on_device((*given, shares))
        add_blend(*moved)
        add_blend_twin(*given, shares)
        selfcheck.require_close("the sum", moved[0], given[0], _FP32_ERROR)


def _check_windows(inputs: _Inputs, longest: int) -> None:
    rows = longest + 1
    with selfcheck.checking("window attention", TOWER):
        bounds = torch.tensor([0, 1, 1, rows], dtype=torch.int32, device="cpu")
        given = *inputs.packed(rows), bounds
        got = window_attention(*inputs.on_device((*given, longest)))
        # The kernel rounds the softmax's weights to the dtype, as flash attention does.
        error = _FP32_ERROR + 2 * torch.finfo(got.dtype).eps
        selfcheck.require_close("the result", got, window_attention_twin(*given), error)


def _check_activation(inputs: _Inputs, fused: Fused) -> None:
    outputs, width = fused.first.weight.shape
    weight = inputs.normal(outputs, width) / width**0.5
    given = inputs.normal(_ROWS, width), weight, inputs.normal(outputs), fused.gated
    with selfcheck.checking("linear and activation", TOWER):
        got = linear_activation(*inputs.on_device(given))
        selfcheck.require_close("the result", got, linear_activation_twin(*given), 10 * _FP32_ERROR)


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
