"""GLM-4V's tower, with learned positions, and GLM-OCR's, which norms q and k instead."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from sglang_mm_resident._vision.tower.layout import Tiling
from sglang_mm_resident._vision.tower.parts import Kind, Parts, blocks_of
from sglang_mm_resident._vision.tower.residual import Residual


def _glm4v(tower: Any) -> Parts:
    learned = tower.embeddings.position_embedding
    side = round(learned.num_embeddings**0.5)
    return _parts(
        tower,
        tiling=Tiling(tower.spatial_merge_size, learned_side=side, taps=4),
        embed=lambda x: Residual(tower.patch_embed(x)).normed(tower.post_conv_layernorm),
        learned=learned,
    )


def _glm_ocr(tower: Any) -> Parts:
    # The config's, as in Transformers. SGLang leaves these two norms at a default of its own.
    eps = tower.post_layernorm.variance_epsilon
    tiling = Tiling(tower.spatial_merge_size)
    return _parts(tower, tiling=tiling, embed=tower.patch_embed, head_norm_eps=eps)


def _parts(tower: Any, **more: Any) -> Parts:
    return Parts(
        modules=[tower],
        convolution=tower.patch_embed.proj,
        blocks=blocks_of(tower),
        mlp_layers=("gate_up_proj", "act_fn", "down_proj"),
        merge=partial(_merge, tower),
        other_norms=[tower.post_layernorm],
        **more,
    )


def _merge(tower: Any, x: Residual) -> torch.Tensor:
    # The convolution's kernel is one cell, so it is a matrix product.
    weight = tower.downsample.weight.permute(0, 2, 3, 1).flatten(1)
    cells = x.normed(tower.post_layernorm).view(-1, weight.shape[1])
    merger, norm = tower.merger, tower.merger.post_projection_norm
    cells = merger.proj(functional.linear(cells, weight, tower.downsample.bias))[0]
    # With torch's eps, as in Transformers. SGLang's layer has a smaller one.
    normed = functional.layer_norm(cells.float(), norm.weight.shape, norm.weight, norm.bias)
    gate, value = merger.gate_up_proj(functional.gelu(normed).to(cells.dtype))[0].chunk(2, dim=1)
    return merger.down_proj(functional.silu(gate) * value)[0]


KINDS = Kind("glm_ocr", "GlmOcrVisionModel", _glm_ocr), Kind("glm4v", "Glm4vVisionModel", _glm4v)
