"""The families that are not Qwen's, each in a real server with chunks of 64."""

import pytest

from bench.harness.judge import generated
from bench.harness.prompts import Image, Prompt, Video
from tests.server import client
from tests.server.launching import AS_ON_A_GPU


@pytest.fixture(scope="module", params=["glm4v", "glm-ocr", "paddleocr-vl"])
def family(request):
    return request.param


@pytest.fixture
def server(servers, family):
    flags = "--chunked-prefill-size", "64", "--cuda-graph-max-bs-prefill", "24"
    return servers(*flags, family=family, env=AS_ON_A_GPU)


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
    with client.another_stream(server):
        check(server, judge, prompt)
    assert server.counters()["mixed"]["eager_steps"] > 0
    text = judge.processor.apply_chat_template(
        prompt.messages(), tokenize=False, add_generation_prompt=True
    )
    reply = client.generate(server, prompt, 4, text=text)
    assert judge.verdict([judge.encode(prompt, chat=True)], *generated(reply)).right
    chat = server.post("/v1/chat/completions", {"messages": prompt.messages(), "max_tokens": 1})
    assert chat.ok, chat.text
    assert "stock_reasons" not in server.counters()["media"]
    client.assert_nothing_left_to_stock(server)


def test_beams_find_their_own_keys(server, judge):
    client.check_beams(server, judge, [Prompt("One way"), Prompt("Another")])


def chat(server, kind, item, **body):
    messages = [{"role": "user", "content": [{"type": kind, kind: item}]}]
    return server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1} | body)


def test_clips_are_served_as_asked_or_refused(server, judge, family):
    clip = Video(448, 448, 8)
    text, url = judge.text(Prompt(clip)), clip.url()
    frames = [Image(56, 56, seed).url() for seed in range(4)]

    def generate(item):
        body = {"text": text or "?", "video_data": [item], "sampling_params": {"max_new_tokens": 1}}
        return server.post("/generate", body)

    for send, tokens in (
        (lambda: generate({"url": url, "fps": 1, "max_tokens_per_frame": 4}), 2 * 4),
        (lambda: chat(server, "video_url", {"url": url, "fps": 2, "max_tokens_per_frame": 16}), 64),
        (lambda: generate(frames), 2 * 4),
    ):
        before, reply = server.counters()["media"]["encoded_tokens"], send()
        if family == "paddleocr-vl":
            assert reply.status_code == 400 and "takes no video" in reply.text
        else:
            assert reply.ok, reply.text
            assert server.counters()["media"]["encoded_tokens"] - before == tokens
    assert "stock_reasons" not in server.counters()["media"]


def test_a_chat_loses_no_part(server):
    image = {"url": Image(56, 56).url()}
    for reply, cause in (
        (chat(server, "audio_url", image), "takes no audio"),
        (chat(server, "image_url", image, input_ids=[65]), "input_ids takes no image_url"),
        (chat(server, "image_url", image | {"content_hash": "sha256:" + 64 * "0"}), "its hash is"),
    ):
        assert reply.status_code == 400 and cause in reply.text, reply.text
