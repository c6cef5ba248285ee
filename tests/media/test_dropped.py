"""What SGLang would leave out of a request, where no server of the tests shows it."""

from types import SimpleNamespace

import pytest
from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._srt.requests import dropped


def manager(model_type, processor=None, model_impl="auto"):
    config = SimpleNamespace(hf_config=SimpleNamespace(model_type=model_type))
    flags = SimpleNamespace(model_impl=model_impl)
    return SimpleNamespace(model_config=config, mm_processor=processor, server_args=flags)


@pytest.mark.parametrize("field", ["image_data", "video_data", "audio_data"])
def test_a_text_model_refuses_media(field):
    dropped.check(GenerateReqInput(text="a", **{field: [None]}), manager("qwen2"))
    with pytest.raises(Refusal, match="only text"):
        dropped.check(GenerateReqInput(text="a", **{field: ["file"]}), manager("qwen2"))


@pytest.mark.parametrize(
    ("kind", "field"),
    [
        (GenerateReqInput, "input_embeds"),
        (GenerateReqInput, "positional_embed_overrides"),
        (EmbeddingReqInput, "embed_overrides"),
    ],
)
def test_embeddings_are_refused_only_where_the_model_cannot_use_them(kind, field):
    request = kind(**{field: [[0.0]]})
    dropped.check(request, manager("qwen2"))
    dropped.check(request, manager("qwen3_vl", object(), "transformers"))
    with pytest.raises(Refusal, match=f"qwen3_vl cannot use {field}"):
        dropped.check(request, manager("qwen3_vl", object()))
