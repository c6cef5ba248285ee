"""The tower's forward pass: SGLang's layers and weights, joined by our kernels."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.vision import VisionAttentionMetadata

from sglang_mm_resident._srt.tower import mlp
from sglang_mm_resident._srt.tower.families import family_of
from sglang_mm_resident._srt.tower.merger import merge
from sglang_mm_resident._srt.tower.residual import DirectResidual, Residual
from sglang_mm_resident._state.grid_tables import Tables
from sglang_mm_resident.kernels._add_blend.op import add_blend
from sglang_mm_resident.kernels._vision_rotary.op import vision_rotary
from sglang_mm_resident.kernels._window_attention.op import window_attention

# SGLang fixes this in all three towers.
_ROTARY_BASE = 10000.0


class Encoder:
    """Queues the same work for all tables of one size, and never reads the device."""

    def __init__(self, tower: Any) -> None:
        self.tower, self.family = tower, family_of(tower)
        self.geometry = self.family.geometry
        self.mlps = [mlp.halves(block.mlp) for block in tower.blocks]
        adding = [
            layer
            for block, halves in zip(tower.blocks, self.mlps, strict=True)
            for layer in (block.attn.proj, halves.last)
        ]
        direct = all(map(DirectResidual.takes, adding))
        self._residual = partial(DirectResidual, layers=adding) if direct else Residual
        attention = tower.blocks[0].attn
        self.heads = attention.num_attention_heads_per_partition
        self.head_size = attention.head_size
        self.patch_width = tower.patch_embed.proj.weight[0].numel()
        steps = torch.arange(0, self.head_size, 4, dtype=torch.float64, device="cpu")
        self._frequencies = (_ROTARY_BASE ** -(steps / self.head_size)).float().to(tower.device)
        self._learned_rows = torch.arange(self.geometry.learned_side**2, device=tower.device)

    def __call__(self, patches: torch.Tensor, tables: Tables) -> list[torch.Tensor]:
        """Takes patches in the tables' order. Returns the embeddings, then any deepstack levels."""
        tower, family = self.tower, self.family
        angles = (tables.places[:, :, None] * self._frequencies).flatten(1)
        cos_sin = torch.stack((angles.cos(), angles.sin()), dim=1)
        bounds = tables.frame_bounds
        frames = VisionAttentionMetadata(bounds, bounds.diff(), tables.longest_frame)

        x = self._residual(self._embed(patches, tables))
        levels = []
        for index, block in enumerate(tower.blocks):
            qkv = block.attn.qkv_proj(x.normed(block.norm1))[0]
            qkv = qkv.view(-1, 3, self.heads, self.head_size)
            if index in family.windowed:
                longest = self.geometry.window_rows
                mixed = window_attention(qkv, cos_sin, tables.window_bounds, longest)
            else:
                vision_rotary(qkv, cos_sin)
                mixed = _attend_within_frames(block.attn, qkv, frames)
            x.add(block.attn.proj, mixed.flatten(1))
            hidden, last = self.mlps[index]
            x.add(last, hidden(x.normed(block.norm2)))
            if index in family.deepstack:
                levels.append(merge(family.deepstack[index], x))
        return [merge(tower.merger, x), *levels]

    def _embed(self, patches: torch.Tensor, tables: Tables) -> torch.Tensor:
        x = self.tower.patch_embed(patches)
        if self.geometry.learned_side:
            # Interpolated at each call, which costs microseconds and cannot outlive the weights.
            learned = self.tower.pos_embed(self._learned_rows)  # whole, even if ranks share it
            add_blend(x, learned, tables.corners, tables.shares.view(torch.float32))
        return x


def _attend_within_frames(
    attention: Any, qkv: torch.Tensor, frames: VisionAttentionMetadata
) -> torch.Tensor:
    q, k, v = (x if attention.pass_strided_qkv else x.contiguous() for x in qkv.unbind(1))
    return attention.qkv_backend.forward(
        q=q, k=k, v=v, bsz=1, seq_len=len(q), cu_seqlens=frames.cu_seqlens, forward_metadata=frames
    )
