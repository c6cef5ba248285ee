"""PaddleOCR-VL's SigLIP tower and its projector.

Its authors lay patches out row by row, and regroup them at the end. Attention does not depend on
their order, so we run them cell by cell throughout.
"""

from typing import Any

import torch
from torch.nn import functional

from sglang_mm_resident._vision.tower.layout import Tiling
from sglang_mm_resident._vision.tower.parts import Block, Kind, Parts
from sglang_mm_resident._vision.tower.residual import Residual


def _parts(model: Any) -> Parts:
    tower, projector = model.visual.vision_model, model.mlp_AR
    convolution, learned = tower.embeddings.patch_embedding, tower.embeddings.position_embedding

    def merge(x: Residual) -> torch.Tensor:
        patches = Residual(x.normed(tower.post_layernorm)).normed(projector.pre_norm)
        cells = patches.view(-1, projector.hidden_size)
        return projector.linear_2(projector.act(projector.linear_1(cells)))

    return Parts(
        modules=[tower, projector],
        tiling=Tiling(
            projector.merge_kernel_size[0], learned_side=round(learned.num_embeddings**0.5)
        ),
        convolution=convolution,
        embed=lambda x: functional.linear(x, convolution.weight.flatten(1), convolution.bias),
        blocks=[
            Block(b.layer_norm1, b.self_attn, b.layer_norm2, b.mlp) for b in tower.encoder.layers
        ],
        mlp_layers=("fc1", "activation_fn", "fc2"),
        merge=merge,
        other_norms=[tower.post_layernorm, projector.pre_norm],
        learned=learned,
        raster=True,
    )


_OWNER, _PARAMETERS = "PaddleOCRVLForConditionalGeneration", ("pixel_values", "image_grid_thw")
KINDS = (Kind("paddleocr_vl", _OWNER, _parts, "encode_image", _PARAMETERS),)
