"""A shared prefix in a real server: with pages of several tokens, and with linear layers."""

import contextlib

import pytest

from tests.server.client import another_stream, check
from tests.server.launching import AS_ON_A_GPU
from tests.server.sharing import about_a_page, ask_together, decoding, questions


def test_questions_about_an_image_share_its_prefill_and_its_keys(servers, judges):
    server = servers("--page-size", "4", family="qwen3-vl", env=AS_ON_A_GPU)
    prompts = questions(8, side=512, words=16)
    prefilled = ask_together(server, judges("qwen3-vl"), prompts, new_tokens=24)
    preamble, image, question = 16 * 18, 16 * 16, 20
    assert prefilled <= preamble + 2 * image + image // 4 + 9 * question
    counters = server.counters()["shared"]
    assert counters["keys_not_read"] > 7 * preamble * 8 and counters["decode"]["steps"] > 8


@pytest.fixture
def linear(servers):
    flags = ("--max-mamba-cache-size", "96", "--cuda-graph-max-bs-prefill", "300")
    return servers(*flags, family="qwen3.5", env=AS_ON_A_GPU)


def test_questions_that_come_after_their_leader_resume_from_its_image(linear, judges):
    leader, *followers = about_a_page(seed=1, count=5)
    before = linear.counters()["steps_by_mode"].get("extend", 0)
    body = leader.generate_body(600) | {"return_logprob": False, "stream": True, "rid": "leader"}
    with linear.post("/generate", body, stream=True) as response:
        lines = response.iter_lines()
        next(lines)
        assert linear.counters()["steps_by_mode"]["extend"] == before + 1
        prefilled = ask_together(linear, judges("qwen3.5"), followers, 8, return_logprob=False)
        reply = check(linear, judges("qwen3.5"), followers[0])
        linear.post("/abort_request", {"rid": "leader"})
    assert prefilled == 4 * (reply["meta_info"]["prompt_tokens"] - 1024)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_question_resumes_from_the_image_of_one_that_has_finished(linear, judges, chunked):
    first, second = about_a_page(seed=2 + chunked, count=2)
    with another_stream(linear) if chunked else contextlib.nullcontext():
        check(linear, judges("qwen3.5"), first, return_logprob=False)
    reply = check(linear, judges("qwen3.5"), second)
    assert reply["meta_info"]["cached_tokens"] > 1024 - 2 * 64


def test_linear_layers_share_keys_in_mixed_steps(linear, judges):
    with decoding(linear, judges("qwen3.5"), about_a_page(seed=4, count=3)):
        before = linear.counters()["shared"]["mixed"]["steps"]
        check(linear, judges("qwen3.5"), *about_a_page(seed=5, count=1))
        assert linear.counters()["shared"]["mixed"]["steps"] > before
