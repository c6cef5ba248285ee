"""A shape's configuration and processor, as Transformers' own classes."""

import json
from pathlib import Path
from typing import Any

import transformers

from . import fp8
from .shapes import ARCHITECTURES, Shape


def vocabulary(tokenizer: Any) -> dict[str, int]:
    ends = {"bos_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    return ends | {"vocab_size": len(tokenizer)}


def model(shape: Shape, tokenizer: Any, dtype: str) -> Any:
    architecture = ARCHITECTURES[shape.model_type]
    ids = architecture.spelling.ids
    common = {"dtype": dtype, "tie_word_embeddings": shape.tied}
    return getattr(transformers, f"{architecture.model}Config")(
        text_config=shape.text | vocabulary(tokenizer) | common,
        vision_config=dict(shape.vision),
        architectures=[f"{architecture.model}ForConditionalGeneration"],
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(ids[name]) for name in ids},
        **architecture.config | common,
    )


def processor(shape: Shape, tokenizer: Any) -> Any:
    architecture, patch = ARCHITECTURES[shape.model_type], shape.vision["patch_size"]
    size = dict(zip(("shortest_edge", "longest_edge"), shape.pixels, strict=True))
    images = getattr(transformers, f"{architecture.images}ImageProcessor")
    parts = {"image_processor": images(patch_size=patch, size=size, **architecture.image_options)}
    if architecture.videos:
        parts["video_processor"] = getattr(transformers, f"{architecture.videos}VideoProcessor")(
            patch_size=patch, size=size | {"longest_edge": shape.video_pixels}
        )
    return getattr(transformers, f"{architecture.processor}Processor")(
        tokenizer=tokenizer, chat_template=tokenizer.chat_template, **parts
    )


def amend(directory: Path, shape: Shape, quantised: bool) -> None:
    """Transformers drops or renames some keys that published checkpoints have and SGLang reads."""
    config = json.loads((path := directory / "config.json").read_text())
    config["text_config"] = shape.text | config["text_config"]
    config["text_config"].pop("num_local_experts", None)
    if quantised:
        config["quantization_config"] = fp8.CONFIG
    path.write_text(json.dumps(config, indent=2))
