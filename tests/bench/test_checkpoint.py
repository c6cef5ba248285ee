"""The weightless models have their published sizes, and the tiny ones show a server's mistakes."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from bench.harness import checkpoint, fp8, language, shapes
from bench.harness.judge import Judge
from bench.harness.prompts import Image, Prompt
from tests.server.fp8_judge import Fp8Judge

# Of the published checkpoints, less their draft layers and PaddleOCR's unused tables.
BILLIONS = {
    "qwen2.5-vl-7b": 8.29,
    "qwen2.5-vl-32b": 33.45,
    "qwen3-vl-2b": 2.13,
    "qwen3-vl-8b": 8.77,
    "qwen3-vl-30b-a3b-fp8": 31.07,
    "qwen3.5-9b": 9.41,
    "qwen3.5-35b-a3b-fp8": 35.11,
    "glm-4.1v-9b": 10.29,
    "glm-ocr": 1.11,
    "paddleocr-vl": 0.91,
}
PROMPT = Prompt("Look:", Image(224, 224), "What is it?")
TOKENS = [*range(40, 64)]


@pytest.mark.parametrize("name", shapes.SHAPES)
def test_a_weightless_checkpoint_has_the_real_models_size(tmp_path, name):
    config = transformers.AutoConfig.from_pretrained(checkpoint.build_weightless(tmp_path, name))
    with torch.device("meta"):
        built = transformers.AutoModelForImageTextToText.from_config(config)
    assert round(built.num_parameters() / 1e9, 2) == BILLIONS[name]
    assert hasattr(config, "quantization_config") == name.endswith("-fp8")


def test_only_dummy_weights_get_made_up_routing():
    assert shapes.environment(["--load-format=dummy"]) == {"SGLANG_SIMULATE_UNIFORM_EXPERTS": "1"}
    assert shapes.environment(["--tp", "2", "--load-format", "dummy"])
    assert not shapes.environment(["--load-format", "auto", "--served-model-name", "dummy"])


@pytest.mark.parametrize(
    "family",
    ["qwen3-vl-moe-fp8", "qwen2.5-vl-fp8", "qwen3.5", "glm4v-moe", "glm-ocr", "paddleocr-vl"],
)
def test_rounding_cannot_hide_a_position_that_ignores_the_image(tmp_path, family, monkeypatch):
    model = checkpoint.build(tmp_path, family, head_size=256 if family == "qwen3.5" else 128)
    judge = Fp8Judge(model) if family.endswith("-fp8") else Judge(model, "bfloat16")
    history = [judge.encode(PROMPT)]
    with monkeypatch.context() as patch:
        counted = torch.arange(history[0]["input_ids"].numel() + len(TOKENS)).expand(3, -1)
        patch.setattr(judge, "positions", lambda _: counted)
        wrong = judge.logprobs([*history, TOKENS])
    error = (wrong - judge.logprobs([*history, TOKENS]))[range(len(TOKENS)), TOKENS].abs().max()
    assert error > judge.verdict(history, TOKENS, None).tolerance


def test_fp8_is_judged_by_the_stored_weights_with_the_room_that_its_rounding_needs(tmp_path):
    model = checkpoint.build(tmp_path, "qwen3-vl-moe-fp8", head_size=128)
    stored, meant = (load_file(each / "model.safetensors") for each in (model, model / fp8.TWIN))
    scaled = [name for name in meant if f"{name}_scale_inv" in stored]
    assert len(scaled) == 3 * 6  # in each layer, four of attention and the experts' two
    for name in scaled:
        scales = stored[f"{name}_scale_inv"].repeat_interleave(128, -1).repeat_interleave(128, -2)
        assert stored[name].dtype == torch.float8_e4m3fn
        assert torch.equal(stored[name].float() * scales, meant[name])
    judges = (
        Judge(model / fp8.TWIN, "bfloat16"),
        Fp8Judge(model),
        Fp8Judge(model, kv_cache=True),
    )
    half, products, cache = (j.verdict([j.encode(PROMPT)], TOKENS, None).tolerance for j in judges)
    assert 2 * half < products != cache


def test_the_language_checkpoint_is_smollm2_on_text_and_also_sees(tmp_path):
    ours, theirs = Judge(language.build(tmp_path)), Judge(language.pretrained())
    question = "What is 12345 + 678?  Réponds en français."
    chat = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    asked = theirs.processor.apply_chat_template([{"role": "user", "content": question}], **chat)
    inputs = ours.encode(Prompt(question), chat=True)
    assert torch.equal(inputs["input_ids"], asked["input_ids"])
    with torch.inference_mode():
        found, expected = ours.model(**inputs).logits, theirs.model(**asked).logits
    words = expected.shape[-1]
    torch.testing.assert_close(found[..., :words], expected, atol=1e-4, rtol=0)
    assert found.softmax(-1)[0, -1, words:].sum() < 1e-6  # the vision tokens

    images = (Prompt(Image(56, 56, seed), "What is it?") for seed in (1, 2))
    first, second = (ours.logprobs([ours.encode(each, chat=True), TOKENS]) for each in images)
    assert (first - second).abs().max() > 0.1
