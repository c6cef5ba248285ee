"""The sizes of the real models that our figures are measured on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from .spelling import GLM, PADDLE, QWEN, Spelling


@dataclass(frozen=True)
class Architecture:
    """Each name is the start of a class's name in Transformers."""

    model: str
    spelling: Spelling
    processor: str
    images: str
    videos: str | None
    image_options: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # at the top of config.json


ARCHITECTURES = {
    "qwen2_vl": Architecture("Qwen2VL", QWEN, "Qwen2VL", "Qwen2VL", "Qwen2VL"),
    "qwen2_5_vl": Architecture("Qwen2_5_VL", QWEN, "Qwen2_5_VL", "Qwen2VL", "Qwen2VL"),
    "qwen3_vl": Architecture("Qwen3VL", QWEN, "Qwen3VL", "Qwen2VL", "Qwen3VL"),
    "qwen3_vl_moe": Architecture("Qwen3VLMoe", QWEN, "Qwen3VL", "Qwen2VL", "Qwen3VL"),
    "qwen3_5": Architecture("Qwen3_5", QWEN, "Qwen3VL", "Qwen2VL", "Qwen3VL"),
    "qwen3_5_moe": Architecture("Qwen3_5Moe", QWEN, "Qwen3VL", "Qwen2VL", "Qwen3VL"),
    "glm4v": Architecture("Glm4v", GLM, "Glm4v", "Glm4v", "Glm4v"),
    "glm4v_moe": Architecture("Glm4vMoe", GLM, "Glm46V", "Glm46V", "Glm46V"),
    "glm_ocr": Architecture("GlmOcr", GLM, "Glm46V", "Glm46V", "Glm46V"),
    "paddleocr_vl": Architecture(
        *("PaddleOCRVL", PADDLE, "PaddleOCRVL", "PaddleOCRVL", None),
        image_options={"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
        config={"rope_is_neox_style": True},
    ),
}


@dataclass(frozen=True)
class Shape:
    model_type: str
    text: dict[str, Any]
    vision: dict[str, Any]
    pixels: tuple[int, int]  # an image's fewest and most
    video_pixels: int = 0
    fp8: bool = False  # in blocks of 128 x 128, but for the tower
    tied: bool = False  # the output layer's weights are the embeddings


def decoder(
    vocabulary: int, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, context: int
) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
    }


def rope(theta: float, sections: list[int], **more: Any) -> dict[str, Any]:
    parameters = {"rope_type": "default", "rope_theta": theta, "mrope_section": sections}
    return {"rope_parameters": parameters | more}


def experts(count: int, chosen: int, mlp: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": mlp}


def tower(depth: int, hidden: int, mlp: int, heads: int, out: int, patch: int) -> dict[str, Any]:
    sizes = {"depth": depth, "hidden_size": hidden, "intermediate_size": mlp, "num_heads": heads}
    return sizes | {"out_hidden_size": out, "patch_size": patch}


def siglip(depth: int, hidden: int, mlp: int, heads: int, image: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": depth, "hidden_size": hidden, "intermediate_size": mlp}
    patches = {"image_size": image, "patch_size": 14, "tokens_per_second": 2}
    return sizes | {"num_attention_heads": heads} | patches


def _qwen25(text: dict[str, Any], tower_mlp: int) -> Shape:
    windows = {"window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]}
    return Shape(
        "qwen2_5_vl",
        text | {"rms_norm_eps": 1e-6} | rope(1e6, [16, 24, 24]),
        tower(32, 1280, tower_mlp, 16, text["hidden_size"], 14)
        | windows
        | {"tokens_per_second": 2},
        pixels=(4 * 28**2, 16384 * 28**2),
        video_pixels=16384 * 28**2,  # a frame
    )


def _qwen3(model_type: str, text: dict[str, Any], fp8: bool = False) -> Shape:
    deepstack = [8, 16, 24] if model_type.startswith("qwen3_vl") else []
    return Shape(
        model_type,
        text | {"rms_norm_eps": 1e-6},
        tower(27, 1152, 4304, 16, text["hidden_size"], 16)
        | {"num_position_embeddings": 2304, "deepstack_visual_indexes": deepstack},
        pixels=(4 * 32**2, 16384 * 32**2),
        video_pixels=131072 * 2 * 32**2,  # a clip; raised, so that a long one is not shrunk
        fp8=fp8,
    )


_QWEN3 = {"head_dim": 128} | rope(5e6, [24, 20, 20], mrope_interleaved=True)
_QWEN35 = {"head_dim": 256, "full_attention_interval": 4, "attn_output_gate": True} | rope(
    1e7, [11, 11, 10], mrope_interleaved=True, partial_rotary_factor=0.25
)
_GLM_PIXELS = (112**2, 12288 * 28**2)

SHAPES = {
    "qwen2.5-vl-7b": _qwen25(decoder(152064, 28, 3584, 18944, 28, 4, 128000), tower_mlp=3420),
    "qwen2.5-vl-32b": _qwen25(decoder(152064, 64, 5120, 27648, 40, 8, 128000), tower_mlp=3456),
    "qwen3-vl-2b": replace(
        _qwen3("qwen3_vl", decoder(151936, 28, 2048, 6144, 16, 8, 262144) | _QWEN3),
        vision=tower(24, 1024, 4096, 16, 2048, 16)
        | {"num_position_embeddings": 2304, "deepstack_visual_indexes": [5, 11, 17]},
        tied=True,
    ),
    "qwen3-vl-8b": _qwen3("qwen3_vl", decoder(151936, 36, 4096, 12288, 32, 8, 262144) | _QWEN3),
    "qwen3-vl-30b-a3b-fp8": _qwen3(
        "qwen3_vl_moe",
        decoder(151936, 48, 2048, 6144, 32, 4, 262144)
        | _QWEN3
        | experts(128, 8, 768)
        | {"norm_topk_prob": True},
        fp8=True,
    ),
    "qwen3.5-9b": _qwen3("qwen3_5", decoder(248320, 32, 4096, 12288, 16, 4, 262144) | _QWEN35),
    "qwen3.5-35b-a3b-fp8": _qwen3(
        "qwen3_5_moe",
        decoder(248320, 40, 2048, 512, 16, 2, 262144)
        | _QWEN35
        | experts(256, 8, 512)
        | {"shared_expert_intermediate_size": 512},
        fp8=True,
    ),
    "glm-4.1v-9b": Shape(
        "glm4v",
        decoder(151552, 40, 4096, 13696, 32, 2, 65536)
        | {"attention_bias": True}
        | rope(1e4, [8, 12, 12], partial_rotary_factor=0.5),
        tower(24, 1536, 13696, 12, 4096, 14),
        _GLM_PIXELS,
        video_pixels=60000 * 28**2,
    ),
    "glm-ocr": Shape(
        "glm_ocr",
        decoder(59392, 16, 1536, 4608, 16, 8, 131072)
        | {"head_dim": 128, "attention_bias": False}
        | rope(1e4, [16, 24, 24], partial_rotary_factor=1.0),
        tower(24, 1024, 4096, 16, 1536, 14),
        _GLM_PIXELS,
        video_pixels=60000 * 28**2,
    ),
    "paddleocr-vl": Shape(
        "paddleocr_vl",
        decoder(103424, 18, 1024, 3072, 16, 2, 131072)
        | {"head_dim": 128}
        | rope(5e5, [16, 24, 24]),
        siglip(27, 1152, 4304, 16, image=384),
        pixels=(144 * 28**2, 1280 * 28**2),
    ),
}


def is_weightless(flags: Sequence[str]) -> bool:
    words = [word for flag in flags for word in flag.split("=", 1)]
    return ("--load-format", "dummy") in itertools.pairwise(words)


def environment(flags: Sequence[str]) -> dict[str, str]:
    """What any server with these flags needs, to cost what the real model does.

    Dummy routers send most tokens to the same few experts, so a step would read too few weights.
    SGLang can spread them evenly, for one more small launch in each layer that has experts.
    """
    return {"SGLANG_SIMULATE_UNIFORM_EXPERTS": "1"} if is_weightless(flags) else {}
