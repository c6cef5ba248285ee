"""The families that are not Qwen's, each in a real server with chunks of 64."""

import pytest

from bench.harness.judge import generated
from bench.harness.prompts import Image, Prompt, Video
from tests.server import client


@pytest.fixture(scope="module", params=["glm4v", "glm-ocr", "paddleocr-vl"])
def family(request):
    return request.param


@pytest.fixture
def server(servers, family):
    return servers("--chunked-prefill-size", "64", family=family)


@pytest.fixture
def judge(judges, family):
    return judges(family)


def check(server, judge, prompt):
    client.check(server, judge, prompt, 4, text=judge.text(prompt))


def test_an_image_is_decoded_and_encoded_once(server, judge):
    page, before = Image(290, 250, 40), server.counters()["media"]
    for prompt in (Prompt("a", page, "?"), Prompt("b", page, "?"), Prompt(page, "and", page, "?")):
        check(server, judge, prompt)
    media = server.counters()["media"]
    spent = [media[name] - before[name] for name in ("decoded", "encoded_tokens")]
    assert spent == [1, 10 * 9]
    assert "stock_reasons" not in media
    client.assert_nothing_left_to_stock(server)


def test_a_chat_with_each_kind_of_media(server, judge, family):
    clip = "" if family == "paddleocr-vl" else Video(112, 84, 6)
    prompt = Prompt(Image(56, 140, 1), "or", clip, Image(100, 61, 2), "?")
    check(server, judge, prompt)
    text = judge.processor.apply_chat_template(
        prompt.messages(), tokenize=False, add_generation_prompt=True
    )
    reply = client.generate(server, prompt, 4, text=text)
    assert judge.verdict([judge.encode(prompt, chat=True)], *generated(reply)).right
    chat = server.post("/v1/chat/completions", {"messages": prompt.messages(), "max_tokens": 1})
    assert chat.ok, chat.text
    assert "stock_reasons" not in server.counters()["media"]
    client.assert_nothing_left_to_stock(server)
