"""What a kind of tower declares. Every layer is one of SGLang's own modules."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from sglang_mm_resident._vision.tower.layout import Tiling
from sglang_mm_resident._vision.tower.residual import Residual

# Turns each cell of patches into one token.
Merge = Callable[[Residual], torch.Tensor]
# Takes the packed qkv, the frames' bounds and the longest frame.
Attend = Callable[[torch.Tensor, torch.Tensor, int], torch.Tensor]


class Block(NamedTuple):
    norm1: Any
    attention: Any
    norm2: Any
    mlp: Any


@dataclass(frozen=True)
class Parts:
    modules: Sequence[Any]  # these hold every weight
    tiling: Tiling
    convolution: Any  # of a patch; its weight gives the patch's width, the dtype and the device
    embed: Callable[[torch.Tensor], torch.Tensor]
    blocks: Sequence[Block]
    mlp_layers: tuple[str, str, str]  # the names of the first, the activation and the last
    merge: Merge
    other_norms: Sequence[Any]  # those outside the blocks
    learned: Any = None  # the table of position embeddings
    windowed: frozenset[int] = frozenset()  # the blocks that attend within windows
    deepstack: Mapping[int, Merge] = field(default_factory=dict)  # by the block that it reads
    head_norm_eps: float | None = None  # if each head of q and k is normed
    raster: bool = False  # whether SGLang passes patches row by row, and not cell by cell


class Kind(NamedTuple):
    module: str  # under sglang.srt.models
    owner: str  # a class there
    parts: Callable[[Any], Parts]
    method: str = "forward"  # it takes patches and grids
    parameters: tuple[str, str] = ("x", "grid_thw")
    with_subclasses: bool = False
    on_oldest: bool = False  # whether we also serve it on SGLang 0.5.23


class Layers(NamedTuple):
    """What only SGLang can say of its layers."""

    is_plain: Callable[[Any], bool]  # its weight and bias say all that it does
    activation_name: Callable[[Any], str | None]
    attention: Callable[[Any], Attend]  # takes a block's
    # Takes a stream. Within it, a graph on that stream may hold the ranks' collectives.
    capturing_ranks: Callable[[Any], AbstractContextManager[Any]] = nullcontext

    def is_whole(self, layer: Any) -> bool:
        """It is plain, and this rank holds all of it."""
        return self.is_plain(layer) and layer.weight.numel() >= layer.input_size * layer.output_size


def blocks_of(tower: Any) -> list[Block]:
    return [Block(block.norm1, block.attn, block.norm2, block.mlp) for block in tower.blocks]
