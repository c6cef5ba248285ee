"""Writes a checkpoint offline: a tiny random model, or a full-size one with no weights."""

import argparse
import itertools
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .shapes import SHAPES

FAMILIES = ("qwen2.5-vl", "qwen2-vl", "qwen3-vl", "qwen2")

_SPECIAL_TOKENS = [
    f"<|{name}|>"
    for name in (
        *("endoftext", "im_start", "im_end", "vision_start", "vision_end"),
        *("vision_pad", "image_pad", "video_pad"),
    )
]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type in ('image', 'image_url') %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type in ('video', 'video_url') %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# With the usual 0.02, positions hardly affect the output, and a wrong one would go unseen.
_WEIGHT_SCALE = 0.15
_HIDDEN = 256


def _tokenizer(size: int = 0) -> Any:
    """A token a byte, filled up to `size` with made-up words that encode as one token each."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spellings = (w for n in range(1, 5) for w in itertools.product(string.ascii_letters, repeat=n))
    count = max(0, size - len(alphabet) - len(_SPECIAL_TOKENS))
    words = ["Ġ" + "".join(letters) for letters in itertools.islice(spellings, count)]  # Ġ: a space
    vocabulary = {token: index for index, token in enumerate(alphabet + words)}
    bytewise = Tokenizer(models.BPE(vocabulary, merges=[(word[:-1], word[-1]) for word in words]))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=bool(words))
    bytewise.decoder = decoders.ByteLevel()
    bytewise.add_special_tokens(_SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=_SPECIAL_TOKENS,  # or a load generator would draw them as text
        chat_template=_CHAT_TEMPLATE,
    )


def _text_config(tokenizer: Any, head_size: int, **rope: Any) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": _HIDDEN,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": _HIDDEN // head_size,
        "num_key_value_heads": _HIDDEN // head_size // 2,
        "max_position_embeddings": 8192,
        # Wider heads get milder weights, or bf16's own rounding would hide a wrong token.
        "initializer_range": _WEIGHT_SCALE * 64 / head_size,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, **rope},
        "bos_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }


def _vision_language(family: str, tokenizer: Any, head_size: int) -> tuple[Any, Any]:
    shares = (6, 5, 5) if family == "qwen3-vl" else (4, 6, 6)
    sections = [share * head_size // 32 for share in shares]
    text = _text_config(tokenizer, head_size, mrope_section=sections)
    vision: dict[str, Any] = {"depth": 2, "num_heads": 2, "initializer_range": _WEIGHT_SCALE}
    tower = {"hidden_size": 64, "intermediate_size": 64, "out_hidden_size": _HIDDEN}
    patch, video = 14, transformers.Qwen2VLVideoProcessor
    if family == "qwen2-vl":
        config, processor = transformers.Qwen2VLConfig, transformers.Qwen2VLProcessor
        vision |= {"embed_dim": 64, "in_chans": 3, "hidden_size": _HIDDEN}
    elif family == "qwen2.5-vl":
        config, processor = transformers.Qwen2_5_VLConfig, transformers.Qwen2_5_VLProcessor
        vision |= {**tower, "fullatt_block_indexes": [1], "tokens_per_second": 16}
    else:
        config, processor = transformers.Qwen3VLConfig, transformers.Qwen3VLProcessor
        text = _text_config(tokenizer, head_size, mrope_section=sections, mrope_interleaved=True)
        text["head_dim"] = head_size
        vision |= {**tower, "deepstack_visual_indexes": [0], "num_position_embeddings": 64}
        patch, video = 16, transformers.Qwen3VLVideoProcessor
    size = {"shortest_edge": (2 * patch) ** 2, "longest_edge": 1280 * (2 * patch) ** 2}
    return (
        config(text_config=text, vision_config=vision, **_media_token_ids(tokenizer)),
        _processor(processor, tokenizer, size, video(patch_size=patch, size=size)),
    )


def _media_token_ids(tokenizer: Any) -> dict[str, int]:
    tokens = {"image": "image_pad", "video": "video_pad"}
    tokens |= {"vision_start": "vision_start", "vision_end": "vision_end"}
    return {f"{k}_token_id": tokenizer.convert_tokens_to_ids(f"<|{v}|>") for k, v in tokens.items()}


def _processor(kind: Any, tokenizer: Any, size: dict[str, int], video: Any) -> Any:
    return kind(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=video.patch_size, size=size),
        video_processor=video,
        tokenizer=tokenizer,
        chat_template=_CHAT_TEMPLATE,
    )


def build_weightless(directory: Path, name: str) -> Path:
    """With `--load-format dummy` it costs what the real model costs. Its answers mean nothing."""
    shape = SHAPES[name]
    tokenizer, patch = _tokenizer(shape.text["vocab_size"]), shape.vision["patch_size"]
    ends = {"bos_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    getattr(transformers, f"{shape.prefix}Config")(
        text_config=shape.text | ends | {"dtype": "bfloat16"},
        vision_config=dict(shape.vision),
        architectures=[f"{shape.prefix}ForConditionalGeneration"],
        dtype="bfloat16",
        tie_word_embeddings=False,
        **_media_token_ids(tokenizer),
    ).save_pretrained(directory)
    size = {"shortest_edge": 4 * (2 * patch) ** 2, "longest_edge": 16384 * (2 * patch) ** 2}
    video = getattr(transformers, shape.video_processor)(
        patch_size=patch, size=size | {"longest_edge": shape.video_pixels}
    )
    processor = getattr(transformers, f"{shape.prefix}Processor")
    _processor(processor, tokenizer, size, video).save_pretrained(directory)
    return directory


def build(directory: Path, family: str = FAMILIES[0], head_size: int = 64) -> Path:
    """Write a two-layer model of `family` with a byte-level tokenizer. "qwen2" has no MRoPE."""
    transformers.logging.disable_progress_bar()
    processor = _tokenizer()
    if family == "qwen2":
        config = transformers.Qwen2Config(**_text_config(processor, head_size))
        auto = transformers.AutoModelForCausalLM
    else:
        config, processor = _vision_language(family, processor, head_size)
        auto = transformers.AutoModelForImageTextToText
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32)
        for name, weight in model.named_parameters():
            # All ones would hide a norm that took the wrong weights.
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                weight.data.uniform_(0.5, 2.0)
    # A generated image token would be a placeholder with no image behind it.
    model.lm_head.weight.data[-len(_SPECIAL_TOKENS) :] = 0
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--family", choices=FAMILIES, default=FAMILIES[0], help="a tiny model")
    kind.add_argument("--weightless", choices=SHAPES, help="serve it with --load-format dummy")
    args = parser.parse_args()
    if args.weightless:
        print(build_weightless(args.directory, args.weightless))
    else:
        print(build(args.directory, args.family))
