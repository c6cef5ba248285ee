"""A random LoRA adapter, saved as PEFT saves one."""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

_RANK = 4


def build(directory: Path, model: Path) -> Path:
    """It changes each layer's `down_proj` enough to change the model's answers."""
    text = transformers.AutoConfig.from_pretrained(model).get_text_config()
    shapes = {"A": (_RANK, text.intermediate_size), "B": (text.hidden_size, _RANK)}
    noise = torch.Generator().manual_seed(0)
    weights = {
        f"base_model.model.model.layers.{layer}.mlp.down_proj.lora_{part}.weight": (
            torch.randn(shape, generator=noise) / shape[1] ** 0.5
        )
        for layer in range(text.num_hidden_layers)
        for part, shape in shapes.items()
    }
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": ["down_proj"]}
    directory.mkdir(exist_ok=True)
    save_file(weights, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return directory


def merged(judge, directory: Path):
    """A judge whose model has the adapter in its weights."""
    judge, weights = copy.deepcopy(judge), load_file(directory / "adapter_model.safetensors")
    for model in filter(None, (judge.model, judge._rounding)):
        for index, layer in enumerate(model.model.language_model.layers):
            name = f"base_model.model.model.layers.{index}.mlp.down_proj.lora_{{}}.weight"
            layer.mlp.down_proj.weight.data += weights[name.format("B")] @ weights[name.format("A")]
    return judge
