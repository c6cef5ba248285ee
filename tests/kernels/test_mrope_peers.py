"""Each layout against the code that defines it: Transformers' models, and SGLang's GLM map."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from sglang_mm_resident.kernels._mrope.spec import axis_of_each_pair
from tests.kernels.mrope_cases import CACHE_ROWS, CASES, EPS, kernel_and_twin, make_call

THETA = 100.0  # small, so that even the slowest pair turns enough to show a wrong axis

MODELS = {
    "qwen2.5-vl-7b": ("qwen2_5_vl", "Qwen2_5_VLTextConfig", "Qwen2_5_VLRotaryEmbedding"),
    "qwen3-vl": ("qwen3_vl", "Qwen3VLTextConfig", "Qwen3VLTextRotaryEmbedding"),
    "qwen3.5": ("qwen3_5", "Qwen3_5TextConfig", "Qwen3_5TextRotaryEmbedding"),
    "glm-4.1v": ("glm4v", "Glm4vTextConfig", "Glm4vTextRotaryEmbedding"),
    "ernie": ("ernie4_5_vl_moe", "Ernie4_5_VLMoeTextConfig", "Ernie4_5_VLMoeTextRotaryEmbedding"),
}


@kernel_and_twin
@pytest.mark.parametrize("name", MODELS)
def test_equal_to_transformers(rotate, name, device):
    case, (family, config_name, embedding_name) = CASES[name], MODELS[name]
    model = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    rotary, norm = 2 * sum(case.sections), name == "qwen3-vl"
    config = getattr(model, config_name)(
        hidden_size=case.q_heads * case.head_size,
        num_attention_heads=case.q_heads,
        num_key_value_heads=case.k_heads,
        head_dim=case.head_size,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": THETA,
            "mrope_section": list(case.sections),
            "partial_rotary_factor": rotary / case.head_size,
        },
    )
    call, _ = make_call(case, device, torch.float32, norm=norm)
    frequencies = 1 / THETA ** (torch.arange(0, rotary, 2) / rotary)
    angles = torch.arange(CACHE_ROWS)[:, None] * frequencies
    call["cos_sin_cache"].copy_(torch.cat([angles.cos(), angles.sin()], dim=1))

    def as_transformers_has_it(name):
        x = call[name].cpu().unflatten(1, (-1, case.head_size)).transpose(0, 1)[None].clone()
        if not norm:
            return x
        layer = model.Qwen3VLTextRMSNorm(case.head_size, eps=EPS)
        layer.load_state_dict({"weight": call[f"{name}_norm_weight"]})
        return layer(x)

    q, k = map(as_transformers_has_it, "qk")
    cos, sin = getattr(model, embedding_name)(config)(q, call["positions"].cpu()[:, None])
    expected = model.apply_rotary_pos_emb(q, k, cos, sin)
    rotate(**call)
    for name, want in zip("qk", expected, strict=True):
        want = want[0].transpose(0, 1).flatten(1)
        torch.testing.assert_close(call[name].cpu(), want, rtol=0, atol=2e-6)


@pytest.mark.parametrize("sections", [(8, 12, 12), (16, 24, 24), (24, 20, 20), (1, 9, 2)])
@pytest.mark.parametrize(("interleaved", "layout"), [(False, None), (True, None), (True, "glm")])
def test_the_axes_equal_sglangs_map(sections, interleaved, layout):
    from sglang.srt.layers.rotary_embedding.mrope import MRotaryEmbedding

    settings = SimpleNamespace(
        mrope_section=sections,
        rotary_dim=2 * sum(sections),
        mrope_interleaved=interleaved,
        mrope_interleaved_glm=layout == "glm",
        cos_sin_cache=torch.empty(0),
    )
    expected = MRotaryEmbedding._build_axis_map(settings).tolist()
    assert list(axis_of_each_pair(sections, interleaved, layout)) == expected
