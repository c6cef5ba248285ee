"""The real server with the Triton kernels executing, judged by Transformers."""

import json

import pytest

from bench.harness.judge import FP32_TOLERANCE, generated
from bench.harness.prompts import Image, Prompt, Video
from tests.server import client, ffmpeg, plugins, saboteur
from tests.server.client import ONE_IMAGE, TEXT, TWO_IMAGES, check, generate
from tests.server.launching import TRITON

SLOTS = 6


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    env = TRITON | ffmpeg.library_env()
    return plugins.installed(saboteur.shift_one_delta, tmp_path_factory.mktemp("plugin"), env)


@pytest.fixture
def server(servers, env):
    running = servers(
        *("--max-running-requests", str(SLOTS), "--enable-streaming-session"),
        *("--mm-process-config", json.dumps({"video": {"min_pixels": 56 * 56}})),
        env=env,
    )
    yield running
    client.assert_nothing_left_to_stock(running)


@pytest.mark.parametrize(
    "prompt",
    [TEXT, ONE_IMAGE, TWO_IMAGES, Prompt("Clip:", Video(112, 84), "And?")],
    ids=["text", "one image", "two images", "video"],
)
def test_agrees_with_transformers(server, judge, prompt):
    before = server.counters()
    found = judge.verdict(
        [judge.encode(prompt, frame_floor=4)], *generated(generate(server, prompt))
    )
    assert found.right, found
    after = server.counters()
    assert after["backend"] == "triton" and after["active"]
    assert after["decode_steps"] - before["decode_steps"] >= 7
    assert after["rotary"]["kernel_calls"] - before["rotary"]["kernel_calls"] >= 2 * 8
    assert after["rotary"]["stock_calls"] == 0
    if prompt is not TEXT:
        assert after["deltas_uploaded"] - before["deltas_uploaded"] == 1


def test_a_delta_that_is_wrong_by_one_fails_that_comparison(server, judge):
    wronged = Prompt("Look:", Image(196, 196), "What is it?")
    assert client.verdict(judge, wronged, generate(server, wronged)).logprob_error > 0.1


def test_mixed_batch_reuses_slots_under_the_overlap_scheduler(server, judge):
    assert len(client.MIXED) > SLOTS and not server.info()["disable_overlap_schedule"]
    before = server.counters()["decode_steps"]
    replies = client.check_together(server, judge)
    tokens = sum(len(reply["output_ids"]) for reply in replies)
    assert server.counters()["decode_steps"] - before < tokens / 2  # they shared their steps


def test_prefix_hit_and_cache_flush(server, judge):
    prompt = Prompt("Again", Image(84, 112, 9), "?")

    def cached():
        meta = check(server, judge, prompt)["meta_info"]
        return meta["cached_tokens"] / (meta["prompt_tokens"] - 1)

    assert server.post("/flush_cache?timeout=60").ok
    assert (cached(), cached()) == (0, 1)
    assert server.post("/flush_cache?timeout=60").ok
    assert cached() == 0


def test_parallel_samples(server, judge):
    # Image placeholders rank in the middle, and the judge cannot read one in a reply.
    replies = generate(server, ONE_IMAGE, sampling={"n": 3, "temperature": 1.0, "top_k": 50})
    assert len({tuple(generated(reply)[0]) for reply in replies}) == 3
    for reply in replies:
        tokens, logprobs = generated(reply)  # sampled, so not the judge's own choices
        right = judge.logprobs([judge.encode(ONE_IMAGE), tokens])[range(len(tokens)), tokens]
        assert logprobs == pytest.approx(right.tolist(), abs=FP32_TOLERANCE)


def test_beam_search(server, judge):
    client.check_beams(server, judge, [ONE_IMAGE])
    client.check_beams(server, judge, client.TWO_SEARCHES)


def test_aborted_image_request_leaves_nothing_behind(server, judge):
    body = TWO_IMAGES.generate_body(2000) | {"stream": True, "rid": "doomed"}
    with server.post("/generate", body, stream=True) as response:
        events = (line[6:] for line in response.iter_lines() if line.startswith(b"data: {"))
        next(events)
        server.post("/abort_request", {"rid": "doomed"})
        *_, last = events
    assert json.loads(last)["meta_info"]["finish_reason"]["type"] == "abort"
    check(server, judge, TEXT)


@pytest.mark.parametrize("streaming", [False, True])
def test_session_with_a_text_turn_and_a_second_image(server, judge, streaming):
    client.check_session(server, judge, streaming)
