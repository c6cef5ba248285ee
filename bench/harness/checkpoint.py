"""Writes a checkpoint: tiny and random, full-size with no weights, or with real language."""

import argparse
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from . import configs, fp8, language, tiny
from .shapes import ARCHITECTURES, SHAPES, Shape
from .spelling import QWEN

FAMILIES = (*tiny.shapes(64), "qwen2")
_WEIGHTS = "model.safetensors"


def _amend_weights(directory: Path, shape: Shape) -> None:
    """Store them as the published checkpoints do, which is how SGLang reads them."""
    weights = load_file(directory / _WEIGHTS)
    if shape.model_type == "qwen3_5":
        weights |= tiny.mtp_weights(weights)
    for name, weight in weights.items():
        inputs = {"gate_up_proj": "hidden_size", "down_proj": "moe_intermediate_size"}
        size = inputs.get(name.rpartition(".experts.")[2])
        if size and weight.shape[1] != shape.text[size]:  # stacked experts have their inputs first
            weights[name] = weight.mT.contiguous()
    if shape.fp8:
        weights, meant = fp8.quantise(weights)
        shutil.rmtree(directory / fp8.TWIN, ignore_errors=True)
        shutil.copytree(directory, directory / fp8.TWIN, ignore=shutil.ignore_patterns(_WEIGHTS))
        save_file(meant, directory / fp8.TWIN / _WEIGHTS, {"format": "pt"})
        configs.amend(directory, shape, quantised=True)
    save_file(weights, directory / _WEIGHTS, {"format": "pt"})


def build_weightless(directory: Path, name: str) -> Path:
    """With `--load-format dummy` it costs what the real model costs. Its answers mean nothing."""
    shape = SHAPES[name]
    tokenizer = ARCHITECTURES[shape.model_type].spelling.tokenizer(shape.text["vocab_size"])
    configs.model(shape, tokenizer, "bfloat16").save_pretrained(directory)
    configs.amend(directory, shape, shape.fp8)
    configs.processor(shape, tokenizer).save_pretrained(directory)
    return directory


def build(directory: Path, family: str = FAMILIES[0], head_size: int = 64) -> Path:
    """Write a tiny model of `family` with a byte-level tokenizer. "qwen2" has no MRoPE."""
    transformers.logging.disable_progress_bar()
    shape = None if family == "qwen2" else tiny.shapes(head_size)[family]
    spelling = ARCHITECTURES[shape.model_type].spelling if shape else QWEN
    processor = tokenizer = spelling.tokenizer()
    if shape:
        config, processor = (
            configs.model(shape, tokenizer, "float32"),
            configs.processor(shape, tokenizer),
        )
        auto = transformers.AutoModelForImageTextToText
    else:
        config = transformers.Qwen2Config(
            **tiny.text_config(head_size) | configs.vocabulary(tokenizer)
        )
        auto = transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=torch.float32)
        tiny.sharpen(model, family)
        # A generated image token would be a placeholder with no image behind it.
        model.lm_head.weight.data[-len(spelling.special_tokens) :] = 0
        model.save_pretrained(directory)
        processor.save_pretrained(directory)
        if shape:
            configs.amend(directory, shape, quantised=False)
            _amend_weights(directory, shape)
    return directory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--family", choices=FAMILIES, default=FAMILIES[0], help="a tiny model")
    kind.add_argument("--weightless", choices=SHAPES, help="serve it with --load-format dummy")
    kind.add_argument("--language", action="store_true", help=f"downloads {language.REPO}")
    args = parser.parse_args()
    if args.weightless:
        print(build_weightless(args.directory, args.weightless))
    elif args.language:
        print(language.build(args.directory))
    else:
        print(build(args.directory, args.family))
