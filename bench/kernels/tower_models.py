"""Vision towers with random weights and no server: Transformers', and SGLang's with the same."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from sglang.srt.layers.rotary_embedding import base, factory
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import glm4v, glm_ocr, paddleocr_vl, qwen2_5_vl, qwen2_vl, qwen3_vl
from sglang.srt.runtime_context import get_context, get_parallel
from torch.nn import functional
from transformers.initialization import no_init_weights
from transformers.models.glm4v import modeling_glm4v
from transformers.models.glm_ocr import modeling_glm_ocr
from transformers.models.paddleocr_vl import modeling_paddleocr_vl
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl
from transformers.models.qwen2_vl import modeling_qwen2_vl
from transformers.models.qwen3_vl import modeling_qwen3_vl

from sglang_mm_resident._vision.tower.layout import frames_of

from ..harness.shapes import SHAPES


class _Paddle(modeling_paddleocr_vl.PaddleOCRVisionModel):
    """With its projector, and called as the other towers are."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.mlp_AR = modeling_paddleocr_vl.PaddleOCRProjector(_paddle_config(config))
        # As in its authors' code. Transformers 5.19 aligns them.
        self.vision_model.embeddings.interpolation_align_corners = False

    def forward(self, patches: torch.Tensor, grid_thw: torch.Tensor) -> Any:
        states = super().forward(patches[None], grid_thw).last_hidden_state
        return SimpleNamespace(pooler_output=self.mlp_AR(states, grid_thw))


def _paddle_config(vision: Any) -> Any:
    text = SimpleNamespace(hidden_size=vision.out_hidden_size)
    return SimpleNamespace(vision_config=vision, text_config=text)


def _stock_paddle(config: Any) -> Any:
    """SGLang's model, less its language model."""
    model = object.__new__(paddleocr_vl.PaddleOCRVLForConditionalGeneration)
    torch.nn.Module.__init__(model)
    model.visual = paddleocr_vl.SiglipVisionModel(config)
    model.mlp_AR = paddleocr_vl.Projector(_paddle_config(config).text_config, config)
    model.forward = lambda patches, grid_thw: model.encode_image(patches, grid_thw)
    return model


_GLM = {"image_size": 336, "num_dummy_heads": 0}
_OCR = _GLM | {"attention_bias": True, "projection_intermediate_size": 4608}
# Transformers' tower, SGLang's, and the real sizes.
FAMILIES: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "qwen2-vl": (
        modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel,
        qwen2_vl.Qwen2VisionTransformer,
        {"in_chans": 3},
    ),
    "qwen2.5-vl": (
        modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel,
        qwen2_5_vl.Qwen2_5_VisionTransformer,
        SHAPES["qwen2.5-vl-7b"].vision,
    ),
    "qwen3-vl": (
        modeling_qwen3_vl.Qwen3VLVisionModel,
        qwen3_vl.Qwen3VLMoeVisionModel,
        SHAPES["qwen3-vl-8b"].vision,
    ),
    "glm4v": (
        modeling_glm4v.Glm4vVisionModel,
        glm4v.Glm4vVisionModel,
        SHAPES["glm-4.1v-9b"].vision | _GLM,
    ),
    "glm-ocr": (
        modeling_glm_ocr.GlmOcrVisionModel,
        glm_ocr.GlmOcrVisionModel,
        SHAPES["glm-ocr"].vision | _OCR,
    ),
    "paddleocr-vl": (
        _Paddle,
        _stock_paddle,
        SHAPES["paddleocr-vl"].vision | {"out_hidden_size": 1024},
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


def reference(family: str, device: torch.device, **sizes: Any) -> Any:
    """In fp32, with weights that bf16 holds exactly, and that keep activations near 1."""
    kind, _, full_size = FAMILIES[family]
    config = kind.config_class(**full_size | sizes)
    with device, no_init_weights():
        tower = kind._from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in tower.named_parameters():
        is_gain = weight.dim() == 1 and name.endswith("weight")
        is_matrix = weight.dim() > 1 and "pos_embed" not in name and "position_embed" not in name
        spread = weight[0].numel() ** -0.5 if is_matrix else 0.3
        weight.data.normal_(float(is_gain), spread, generator=generator)
        weight.data.copy_(weight.data.bfloat16())
    return tower


def stock(family: str, source: Any, dtype: torch.dtype) -> Any:
    """Call under `one_rank`."""
    with source.device, set_default_torch_dtype(dtype):
        tower = FAMILIES[family][1](source.config)
    weights = source.state_dict()
    for name, weight in tower.named_parameters():
        if not (parts := _sources(name.removeprefix("visual."), weights)):
            weight.data.fill_(torch.nan)  # SGLang keeps a few layers that it never calls
            continue
        # SGLang pads some widths with zeros.
        for part, target in zip(parts, weight.data.chunk(len(parts)), strict=True):
            given = weights[part]
            missing = [
                (0, want - have) for want, have in zip(target.shape, given.shape, strict=True)
            ]
            target.copy_(functional.pad(given, sum(reversed(missing), ())))
    return tower


def _sources(name: str, weights: dict[str, Any]) -> list[str]:
    """The names in Transformers of what one of SGLang's weights stacks."""
    for stacked, parts in (
        ("qkv_proj", ["qkv"]),
        ("qkv_proj", ["q_proj", "k_proj", "v_proj"]),
        ("gate_up", ["gate", "up"]),
        ("self_attn.proj", ["self_attn.out_proj"]),
    ):
        if stacked in name and name.replace(stacked, parts[0]) in weights:
            return [name.replace(stacked, part) for part in parts]
    return [name] if name in weights else []


def patches_for(source: Any, grid_thw: torch.Tensor, seed: int = 0) -> torch.Tensor:
    patch = (
        (3, 14, 14) if isinstance(source, _Paddle) else (source.patch_embed.proj.weight[0].numel(),)
    )
    shape = (int(grid_thw.prod(1).sum()), *patch)
    generator = torch.Generator(source.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=source.device).bfloat16()


def truth(source: Any, patches: torch.Tensor, grid_thw: torch.Tensor) -> torch.Tensor:
    """Transformers' embeddings in SGLang's layout, with deepstack levels side by side."""
    if "qwen" not in source.config.model_type:  # these models give their tower a grid a frame
        grid_thw = torch.tensor([(1, *frame) for frame in frames_of(grid_thw.tolist())])
    with torch.backends.cudnn.flags(enabled=False):  # its convolutions round to tf32
        out = source(patches.float(), grid_thw.to(patches.device))
    return torch.cat([out.pooler_output, *getattr(out, "deepstack_features", ())], dim=1)


def error(got: torch.Tensor, right: torch.Tensor) -> float:
    return float((got.float() - right).norm() / right.norm())
