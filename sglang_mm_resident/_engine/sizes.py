"""How many tokens a mixed step may hold, from the model's shape."""

from typing import Any

SPACING = 64
# Below 64, Qwen3.5's linear layers need a graph for each size of their kernel's tiles.
_SMALL_GRAPHS = (8, 16, 32, 64, 96, 128, 160, 192, 224, 256)
# SGLang sizes its chunk by the GPU. A model of this many weights gets this share of it: on Hopper,
# a 720p image and the decode rows, in about 30 ms.
_WEIGHTS, _SHARE_OF_CHUNK = 7e9, 3 / 16
# Grouped products over many small experts reach about half the rate of dense ones.
_EXPERT_COST = 2.5
# Of the largest step. A smaller one would take the host longer than the device.
_SMALLEST_SHARE = 5 / 12


def largest_step(text_config: Any, chunk: int, ranks: int) -> int:
    """Smaller models take more tokens, or the host would be slower than the device."""
    tokens = chunk * _SHARE_OF_CHUNK * _WEIGHTS * ranks / _weights_a_token(text_config)
    least = max(chunk * _SHARE_OF_CHUNK, 4 * SPACING)
    return int(min(max(tokens, least), max(chunk / 2, least))) // SPACING * SPACING


def smallest_step(largest: int) -> int:
    return max(round(largest * _SMALLEST_SHARE / SPACING), 4) * SPACING


def tower_work(chunk: int) -> int:
    """Towers are of much the same size, and this takes them about as long as the largest step."""
    return chunk // 3


def graph_sizes(largest: int) -> list[int]:
    """Padding wastes at most 64 tokens, or a twelfth of the step."""
    sizes = [*_SMALL_GRAPHS]
    while sizes[-1] < largest:
        sizes.append(sizes[-1] + max(sizes[-1] // 12 // SPACING, 1) * SPACING)
    return [*(size for size in sizes if size < largest), largest]


def _weights_a_token(config: Any) -> float:
    hidden, heads = config.hidden_size, config.num_attention_heads
    head = getattr(config, "head_dim", None) or hidden // heads
    attention = 2 * head * (heads + config.num_key_value_heads)
    if "moe" in config.model_type:
        width = _EXPERT_COST * config.num_experts_per_tok * config.moe_intermediate_size
    else:
        width = config.intermediate_size
    return config.num_hidden_layers * hidden * (attention + 3 * width)
