"""The half-precision verdict passes Transformers' own half precision, and no single fault."""

import pytest
import torch
import transformers

from bench.harness import checkpoint
from bench.harness.judge import Judge
from bench.harness.prompts import Image, Prompt

TOKENS = 12


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoint.build(tmp_path_factory.mktemp("model"), head_size=128)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_one_wrong_token_or_log_prob_fails(model, dtype):
    judge = Judge(model, dtype)
    prompt = judge.encode(Prompt("Look:", Image(56, 84), "What?"))
    server = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
    options = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    reply = server.generate(**prompt, max_new_tokens=TOKENS, do_sample=False, **options)
    steps = torch.cat(reply.logits).float().log_softmax(-1)
    logprobs, tokens = (column.tolist() for column in steps.max(-1))
    assert judge.verdict([prompt], tokens, logprobs).right
    assert judge.verdict([prompt], tokens, None).right

    # The last token, so that nothing after it gives the fault away. Its log-prob is honest.
    fifth = steps[-1].topk(5)
    wrong = [*tokens[:-1], fifth.indices[-1].item()]
    assert not judge.verdict([prompt], wrong, [*logprobs[:-1], fifth.values[-1].item()]).right
    assert not judge.verdict([prompt], wrong, None).right
    logprobs[3] -= {"float16": 0.05, "bfloat16": 0.3}[dtype]
    assert not judge.verdict([prompt], tokens, logprobs).right
