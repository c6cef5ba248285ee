"""The sizes and random weights of the tiny models, chosen so that a server's mistakes show."""

import re
from dataclasses import replace
from typing import Any

import torch

from .shapes import Shape, decoder, experts, rope, siglip, tower

# With the usual 0.02, positions hardly affect the output, and a wrong one would go unseen.
_WEIGHT_SCALE = 0.15
_HIDDEN = 256
_NORMS = ("q_norm.weight", "k_norm.weight")
# Tests and figures rest on these models' exact weights, so only their q and k norms are drawn.
_PLAIN = ("qwen2.5-vl", "qwen2-vl", "qwen3-vl", "qwen2")


def text_config(head_size: int) -> dict[str, Any]:
    heads = max(2, _HIDDEN // head_size)
    return decoder(0, 2, _HIDDEN, 256, heads, heads // 2, 8192) | {
        # Wider heads get milder weights, or bf16's own rounding would hide a wrong token.
        "initializer_range": _WEIGHT_SCALE * 64 / head_size,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    }


def shapes(head_size: int) -> dict[str, Shape]:
    def shape(model_type: str, text: dict[str, Any], vision: dict[str, Any]) -> Shape:
        token = (2 * vision["patch_size"]) ** 2
        # GLM counts an image's pixels twice, as two frames.
        fewest = 2 * token if model_type.startswith("glm") else token
        vision = vision | {"initializer_range": _WEIGHT_SCALE}
        text = text_config(head_size) | text
        return Shape(model_type, text, vision, (fewest, 1280 * token), 1280 * token)

    def turning(part: float, *shares: int, **more: Any) -> dict[str, Any]:
        """That `part` of each head is rotated. Its pairs go to time, height and width by shares."""
        pairs = int(head_size * part) // 2
        height, width = (share * pairs // sum(shares) for share in shares[1:])
        return rope(10000.0, [pairs - height - width, height, width], **more)

    qwen2_tower = {"depth": 2, "num_heads": 2, "embed_dim": 64, "in_chans": 3, "patch_size": 14}
    windows = {"fullatt_block_indexes": [1], "tokens_per_second": 16}
    qwen25 = shape("qwen2_5_vl", turning(1, 4, 6, 6), tower(2, 64, 64, 2, _HIDDEN, 14) | windows)
    head = {"head_dim": head_size}
    qwen3 = head | turning(1, 6, 5, 5, mrope_interleaved=True)
    qwen3_tower = tower(2, 64, 64, 2, _HIDDEN, 16) | {"num_position_embeddings": 64}
    deepstack = qwen3_tower | {"deepstack_visual_indexes": [0]}
    # Many of few experts, so that the one which rounding may swap for another weighs little.
    routed = experts(8, 7, 512) | {"norm_topk_prob": True, "num_hidden_layers": 3}
    # SGLang's model with experts adds the tower's inner features to three layers, always.
    three_levels = qwen3_tower | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
    moe = shape("qwen3_vl_moe", qwen3 | routed, three_levels)
    glm_experts = {"n_routed_experts": 8, "num_experts_per_tok": 6, "moe_intermediate_size": 256}
    glm = {"attention_bias": True} | turning(0.5, 4, 6, 6, partial_rotary_factor=0.5)
    glm_tower = tower(2, 128, 384, 2, _HIDDEN, 14) | {"image_size": 112}
    hybrid = {"num_hidden_layers": 4, "full_attention_interval": 2, "initializer_range": 0.075}
    hybrid |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mtp_num_hidden_layers": 1}
    hybrid |= turning(0.25, 11, 11, 10, mrope_interleaved=True, partial_rotary_factor=0.25)
    no_deepstack: dict[str, Any] = qwen3_tower | {"deepstack_visual_indexes": []}
    shared_expert = experts(8, 7, 256) | {"shared_expert_intermediate_size": 256}
    hybrid_moe = shape("qwen3_5_moe", head | hybrid | shared_expert, no_deepstack)
    return {
        "qwen2.5-vl": qwen25,
        "qwen2.5-vl-fp8": replace(qwen25, fp8=True),
        "qwen2-vl": shape("qwen2_vl", turning(1, 4, 6, 6), qwen2_tower | {"hidden_size": _HIDDEN}),
        "qwen3-vl": shape("qwen3_vl", qwen3, deepstack),
        "qwen3-vl-moe": moe,
        "qwen3-vl-moe-fp8": replace(moe, fp8=True),
        "qwen3.5": shape("qwen3_5", head | hybrid, no_deepstack),
        "qwen3.5-moe": hybrid_moe,
        "qwen3.5-moe-fp8": replace(hybrid_moe, fp8=True),
        "glm4v": shape("glm4v", glm, glm_tower),
        "glm4v-moe": shape("glm4v_moe", head | glm | glm_experts, glm_tower),
        "glm-ocr": shape(
            "glm_ocr",
            head | {"attention_bias": False} | turning(1, 4, 6, 6, partial_rotary_factor=1.0),
            glm_tower
            | {"intermediate_size": 2 * _HIDDEN},  # narrower than its merger, as published
        ),
        "paddleocr-vl": shape(
            "paddleocr_vl", head | turning(1, 4, 6, 6), siglip(2, 144, 208, 2, image=112)
        ),
    }


@torch.no_grad()
def sharpen(model: Any, family: str) -> None:
    """Replace the initial values that would hide a mistake: ones, zeros and a short memory."""
    hybrid = family.startswith("qwen3.5")
    one = 0.0 if hybrid else 1.0  # its norms multiply by 1 + weight
    for name, weight in model.named_parameters():
        if name.endswith(_NORMS):
            weight.uniform_(one - 0.5, one + 1.0)
        elif family in _PLAIN:
            continue
        elif name.endswith(".bias"):
            weight.normal_(std=0.1)
        elif "norm" in name:
            weight.add_(torch.empty_like(weight).uniform_(-0.25, 0.25))
        elif name.endswith("mlp.gate.weight"):
            weight.normal_(std=0.15)  # a decided router
        elif name.endswith("A_log"):
            weight.uniform_(-6.5, -3.0)  # a linear layer remembers 15 to 500 tokens
        elif hybrid and "embed_tokens" in name:
            weight.normal_(std=3.0)  # the last token says enough for a draft to be right at times
        elif hybrid and "o_proj" in name:
            weight.mul_(3)  # positions reach only these layers, through a gate
        elif ("-moe" in family or "-fp8" in family) and re.search("layers.*down_proj", name):
            weight.mul_(0.3)  # rounding moves these outputs most
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias[1::4] = -2  # GLM's last choice weighs much, so rounding must not decide it


def mtp_weights(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Qwen3.5's draft layer, which Transformers lacks: the model's own last one, fed the token."""
    last = "model.language_model.layers.3."
    layer = {n.removeprefix(last): w.clone() for n, w in weights.items() if n.startswith(last)}
    identity = torch.eye(_HIDDEN)
    return {f"mtp.layers.0.{name}": weight for name, weight in layer.items()} | {
        "mtp.fc.weight": torch.cat([10 * identity, 0.3 * identity], dim=1),
        "mtp.pre_fc_norm_embedding.weight": torch.zeros(_HIDDEN),
        "mtp.pre_fc_norm_hidden.weight": torch.zeros(_HIDDEN),
        "mtp.norm.weight": weights["model.language_model.norm.weight"].clone(),
    }
