"""A Qwen2.5-VL that writes real language: SmolLM2 behind a small random tower."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from . import configs, tiny
from .shapes import Shape, rope
from .spelling import QWEN

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = ["*config.json", "tokenizer.json", "model.safetensors"]
_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)


def pretrained() -> Path:
    """SmolLM2's own folder in Hugging Face's cache. The first call downloads it."""
    return Path(snapshot_download(REPO, allow_patterns=_FILES))


def build(directory: Path) -> Path:
    """On text alone its chat tokens and logits are SmolLM2's, since MRoPE is then plain RoPE."""
    transformers.logging.disable_progress_bar()
    folder = pretrained()
    source = transformers.AutoModelForCausalLM.from_pretrained(folder)
    shape, tokenizer = _shape(source.config), _tokenizer(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = configs.model(shape, tokenizer, "float32")
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    decoder = model.model.language_model
    weights = source.model.float().state_dict()
    # Each new token gets the mean logit, so that the model does not write it.
    words = weights["embed_tokens.weight"]
    new = words.mean(0).expand(len(tokenizer) - len(words), -1)
    weights["embed_tokens.weight"] = torch.cat([words, new])
    biases = {n: torch.zeros_like(b) for n, b in decoder.named_parameters() if n.endswith(".bias")}
    decoder.load_state_dict(weights | biases)
    model.save_pretrained(directory)
    configs.processor(shape, tokenizer).save_pretrained(directory)
    configs.amend(directory, shape, quantised=False)
    return directory


def _shape(config: Any) -> Shape:
    small = tiny.shapes(config.head_dim)["qwen2.5-vl"]
    sections = small.text["rope_parameters"]["mrope_section"]
    text = {name: getattr(config, name) for name in _SIZES}
    text |= rope(config.rope_parameters["rope_theta"], sections)
    vision = small.vision | {"out_hidden_size": config.hidden_size}
    return replace(small, text=text, vision=vision, tied=True)


def _tokenizer(folder: Path) -> Any:
    """SmolLM2 marks turns as Qwen does, and opens a chat with a system message of its own."""
    source = transformers.AutoTokenizer.from_pretrained(folder)
    opened = source.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
    system = opened.partition("<|im_start|>user")[0]
    opening = "{% if messages[0].role != 'system' %}" + system + "{% endif %}"
    return QWEN.wrap(source.backend_tokenizer, opening)
