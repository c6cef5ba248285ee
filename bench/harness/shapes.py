"""The sizes of the real models that our figures are measured on."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    prefix: str  # of its classes in Transformers
    model_type: str
    text: dict[str, Any]
    vision: dict[str, Any]
    video_processor: str
    video_pixels: int


SHAPES = {
    "qwen2.5-vl-7b": Shape(
        prefix="Qwen2_5_VL",
        model_type="qwen2_5_vl",
        text={
            "vocab_size": 152064,
            "hidden_size": 3584,
            "intermediate_size": 18944,
            "num_hidden_layers": 28,
            "num_attention_heads": 28,
            "num_key_value_heads": 4,
            "max_position_embeddings": 128000,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e6,
                "mrope_section": [16, 24, 24],
            },
        },
        vision={
            "depth": 32,
            "hidden_size": 1280,
            "intermediate_size": 3420,
            "num_heads": 16,
            "out_hidden_size": 3584,
            "patch_size": 14,
            "window_size": 112,
            "fullatt_block_indexes": [7, 15, 23, 31],
            "tokens_per_second": 2,
        },
        video_processor="Qwen2VLVideoProcessor",
        video_pixels=16384 * 28 * 28,  # a frame
    ),
    "qwen3-vl-8b": Shape(
        prefix="Qwen3VL",
        model_type="qwen3_vl",
        text={
            "vocab_size": 151936,
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "num_hidden_layers": 36,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 5e6,
                "mrope_section": [24, 20, 20],
                "mrope_interleaved": True,
            },
        },
        vision={
            "depth": 27,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_heads": 16,
            "out_hidden_size": 4096,
            "patch_size": 16,
            "num_position_embeddings": 2304,
            "deepstack_visual_indexes": [8, 16, 24],
        },
        video_processor="Qwen3VLVideoProcessor",
        video_pixels=131072 * 2 * 32 * 32,  # a clip; raised, so that a long one is not shrunk
    ),
}


def name_of(config: Any) -> str | None:
    """Which of them a Transformers configuration has the size of."""
    text = config.get_text_config()
    for name, shape in SHAPES.items():
        sizes = ("hidden_size", "num_hidden_layers")
        if config.model_type == shape.model_type and all(
            getattr(text, size) == shape.text[size] for size in sizes
        ):
            return name
    return None
