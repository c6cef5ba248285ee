"""Vision towers with random weights and no server: Transformers', and SGLang's with the same."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from sglang.srt.layers.rotary_embedding import base, factory
from sglang.srt.models.qwen2_5_vl import Qwen2_5_VisionTransformer
from sglang.srt.models.qwen2_vl import Qwen2VisionTransformer
from sglang.srt.models.qwen3_vl import Qwen3VLMoeVisionModel
from sglang.srt.runtime_context import get_context, get_parallel
from torch.nn import functional
from transformers.initialization import no_init_weights
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl
from transformers.models.qwen2_vl import modeling_qwen2_vl
from transformers.models.qwen3_vl import modeling_qwen3_vl

# Transformers' tower, SGLang's, and the 7B or 8B model's sizes.
FAMILIES: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "qwen2-vl": (
        modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel,
        Qwen2VisionTransformer,
        dict(depth=32, embed_dim=1280, hidden_size=3584, num_heads=16, in_chans=3),
    ),
    "qwen2.5-vl": (
        modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel,
        Qwen2_5_VisionTransformer,
        dict(depth=32, hidden_size=1280, intermediate_size=3420, out_hidden_size=3584),
    ),
    "qwen3-vl": (
        modeling_qwen3_vl.Qwen3VLVisionModel,
        Qwen3VLMoeVisionModel,
        dict(depth=27, hidden_size=1152, intermediate_size=4304, out_hidden_size=4096),
    ),
}
# Two heads, of the real size.
_NARROW = dict(depth=3, num_heads=2, intermediate_size=64, out_hidden_size=48)
_SMALL: dict[str, dict[str, Any]] = {
    "qwen2-vl": dict(depth=2, num_heads=2, embed_dim=160, hidden_size=48),
    "qwen2.5-vl": dict(_NARROW, hidden_size=160, fullatt_block_indexes=[1]),
    "qwen3-vl": dict(
        _NARROW, hidden_size=144, deepstack_visual_indexes=[0, 2], num_position_embeddings=64
    ),
}


@contextlib.contextmanager
def one_rank(device: torch.device, **server_args: Any) -> Iterator[None]:
    """What SGLang's layers expect of a server."""
    group = SimpleNamespace(world_size=1, rank_in_group=0, is_first_rank=True)
    ranks = dict(tp_size=1, tp_rank=0, attn_tp_size=1, attn_tp_rank=0)
    if device.type == "cpu":
        server_args.setdefault("mm_attention_backend", "sdpa")
    with (
        get_context().override_server_args(**server_args),
        get_parallel().override(**ranks, tp_group=group, attn_tp_group=group, pp_group=group),
        # With no platform chosen, SGLang's rotary modules would import vLLM.
        mock.patch.object(base, "_is_cpu", device.type == "cpu"),
        mock.patch.dict(factory._ROPE_DICT, clear=True),
        torch.no_grad(),
    ):
        yield


def reference(family: str, device: torch.device, small: bool = False) -> Any:
    """In fp32, with weights that bf16 holds exactly, and that keep activations near 1."""
    kind, _, full_size = FAMILIES[family]
    config = kind.config_class(**full_size | (_SMALL[family] if small else {}))
    with device, no_init_weights():
        tower = kind._from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in tower.named_parameters():
        is_gain = weight.dim() == 1 and name.endswith("weight")
        spread = weight[0].numel() ** -0.5 if weight.dim() > 1 and "pos_embed" not in name else 0.3
        weight.data.normal_(float(is_gain), spread, generator=generator)
        weight.data.copy_(weight.data.bfloat16())
    return tower


def stock(family: str, source: Any, dtype: torch.dtype) -> Any:
    """Call under `one_rank`."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with source.device:
            tower = FAMILIES[family][1](source.config)
    finally:
        torch.set_default_dtype(default)
    weights = source.state_dict()
    for name, weight in tower.named_parameters():
        name = name.replace("qkv_proj", "qkv")
        parts = [name.replace("gate_up", half) for half in ("gate", "up") if "gate_up" in name]
        # SGLang pads some widths with zeros.
        for part, target in zip(parts or [name], weight.data.chunk(len(parts) or 1), strict=True):
            given = weights[part]
            missing = [
                (0, want - have) for want, have in zip(target.shape, given.shape, strict=True)
            ]
            target.copy_(functional.pad(given, sum(reversed(missing), ())))
    return tower


def patches_for(source: Any, grid_thw: torch.Tensor, seed: int = 0) -> torch.Tensor:
    shape = (int(grid_thw.prod(1).sum()), source.patch_embed.proj.weight[0].numel())
    generator = torch.Generator(source.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=source.device).bfloat16()


def truth(source: Any, patches: torch.Tensor, grid_thw: torch.Tensor) -> torch.Tensor:
    """Transformers' embeddings in SGLang's layout, with deepstack levels side by side."""
    with torch.backends.cudnn.flags(enabled=False):  # its convolutions round to tf32
        out = source(patches.float(), grid_thw.to(patches.device))
    return torch.cat([out.pooler_output, *getattr(out, "deepstack_features", ())], dim=1)


def error(got: torch.Tensor, right: torch.Tensor) -> float:
    return float((got.float() - right).norm() / right.norm())
