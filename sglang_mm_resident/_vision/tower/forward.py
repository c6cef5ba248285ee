"""The tower's forward pass, which may pause after any block."""

from collections.abc import Iterator
from functools import partial

import torch

from sglang_mm_resident._vision.tower import mlp
from sglang_mm_resident._vision.tower.parts import Layers, Parts
from sglang_mm_resident._vision.tower.residual import DirectResidual, Residual
from sglang_mm_resident._vision.tower.tables import Tables
from sglang_mm_resident.kernels import (
    _add_blend,
    _add_norm,
    _linear_activation,
    _vision_rotary,
    _window_attention,
)
from sglang_mm_resident.kernels._samples import Draw, Sample

# SGLang fixes this in every tower.
_ROTARY_BASE = 10000.0


class Forward:
    """Queues the same work for all tables of one size, and never reads the device."""

    def __init__(self, parts: Parts, layers: Layers) -> None:
        self.parts, self.layers = parts, layers
        weight, attention = parts.convolution.weight, parts.blocks[0].attention
        self.device, self.dtype, self.patch_width = weight.device, weight.dtype, weight[0].numel()
        self.heads, self.size = attention.num_attention_heads_per_partition, attention.head_size
        self._mlps = [mlp.halves(block.mlp, parts.mlp_layers, layers) for block in parts.blocks]
        self._attend = [layers.attention(block.attention) for block in parts.blocks]
        adding = [
            layer
            for block, halves in zip(parts.blocks, self._mlps, strict=True)
            for layer in (block.attention.proj, halves.last)
        ]
        direct = all(map(layers.is_whole, adding)) and len({x.bias is None for x in adding}) == 1
        self.split = attention.tp_size > 1  # over ranks
        self._residual = partial(DirectResidual, layers=adding) if direct else Residual
        steps = torch.arange(0, self.size, 4, dtype=torch.float64, device="cpu")
        self._frequencies = (_ROTARY_BASE ** -(steps / self.size)).float().to(self.device)
        self._learned_rows = torch.arange(parts.tiling.learned_side**2, device=self.device)

    def __call__(self, patches: torch.Tensor, tables: Tables) -> list[torch.Tensor]:
        """Takes patches in the tables' order. Returns the embeddings, then any deepstack levels."""
        return list(self.by_block(patches, tables))[-1]

    def by_block(self, patches: torch.Tensor, tables: Tables) -> Iterator[list[torch.Tensor]]:
        """Yields an empty list after each block but the last, and then the result."""
        parts, levels = self.parts, []
        angles = (tables.places[:, :, None] * self._frequencies).flatten(1)
        cos_sin = torch.stack((angles.cos(), angles.sin()), dim=1)
        embedded = parts.embed(patches)
        if parts.learned is not None:
            # Interpolated at each call, which is cheap and cannot outlive the weights.
            learned = parts.learned(self._learned_rows)  # whole, even if ranks share it
            _add_blend.add_blend(embedded, learned, tables.picks, tables.shares)
        x = self._residual(embedded)
        for index in range(len(parts.blocks)):
            if index:
                yield []
            self._block(index, x, cos_sin, tables)
            if index in parts.deepstack:
                levels.append(parts.deepstack[index](x))
        yield [parts.merge(x), *levels]

    def _block(self, index: int, x: Residual, cos_sin: torch.Tensor, tables: Tables) -> None:
        parts, halves = self.parts, self._mlps[index]
        norm1, attention, norm2, _ = parts.blocks[index]
        qkv = attention.qkv_proj(x.normed(norm1))[0].view(-1, 3, self.heads, self.size)
        if index in parts.windowed:
            longest = parts.tiling.window_rows
            mixed = _window_attention.window_attention(qkv, cos_sin, tables.window_bounds, longest)
        else:
            eps = parts.head_norm_eps
            norm = () if eps is None else (attention.q_norm.weight, attention.k_norm.weight, eps)
            _vision_rotary.vision_rotary(qkv, cos_sin, *norm)
            mixed = self._attend[index](qkv, tables.frame_bounds, tables.longest_frame)
        x.add(attention.proj, mixed.flatten(1))
        x.add(halves.last, halves.hidden(x.normed(norm2)))

    def samples(self, draw: Draw) -> Iterator[Sample]:
        """A call of each variant of a kernel that this tower launches."""
        parts, tiling = self.parts, self.parts.tiling
        yield _vision_rotary.sample(draw, self.heads, self.size, parts.head_norm_eps is not None)
        norms = parts.blocks[0].norm1, *parts.other_norms
        for norm in {(type(each), len(each.weight)): each for each in norms}.values():
            yield from _add_norm.samples(draw, norm.weight, isinstance(norm, torch.nn.LayerNorm))
        if tiling.learned_side:
            yield _add_blend.sample(draw, len(norms[0].weight), tiling.taps**2)
        if parts.windowed:
            yield _window_attention.sample(draw, self.heads, self.size, tiling.window_rows)
        for first, gated in [halves.fused for halves in self._mlps if halves.fused][:1]:
            outputs, width = first.weight.shape
            yield _linear_activation.sample(draw, outputs, width, first.bias is not None, gated)
