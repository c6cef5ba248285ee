"""Sends requests to a real server and has Transformers judge the replies."""

import collections
import contextlib
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

from bench.harness.judge import FP32_TOLERANCE, generated
from bench.harness.prompts import Image, Prompt

TEXT = Prompt("What is the capital of France?")
ONE_IMAGE = Prompt("Look:", Image(112, 112), "What is it?")
TWO_IMAGES = Prompt(Image(56, 140, 1), " or ", Image(168, 84, 2), "Which?")
TWO_SEARCHES = [Prompt("A", Image(112, 112, 11), "?"), Prompt("B", Image(84, 56, 12), "?")]
MIXED = [
    ONE_IMAGE,
    TEXT,
    TWO_IMAGES,
    Prompt("Count: 1, 2,"),
    Prompt(Image(168, 140, 3), "Why?"),  # large enough to travel through shared memory
    Prompt("Tall", Image(84, 168, 4)),
    Prompt("Short"),
]


def generate(server, prompt, new_tokens=8, *, sampling=None, **body):
    response = server.post("/generate", prompt.generate_body(new_tokens, **sampling or {}) | body)
    assert response.ok, response.text
    return response.json()


def verdict(judge, prompt, reply):
    return judge.verdict([judge.encode(prompt)], *generated(reply))


def check(server, judge, prompt, new_tokens=8, **body):
    reply = generate(server, prompt, new_tokens, **body)
    assert len(generated(reply)[0]) == new_tokens
    found = verdict(judge, prompt, reply)
    assert found.right, (prompt, found)
    return reply


def check_together(server, judge, prompts=MIXED, new_tokens=6, **body):
    replies = judge_together(server, judge, prompts, new_tokens, **body)
    assert_nothing_left_to_stock(server)
    return replies


def judge_together(server, judge, prompts, new_tokens, **body):
    """Lengths differ, so requests finish apart and the waiting ones take over their slots."""
    with ThreadPoolExecutor(len(prompts)) as threads:
        sent = [
            threads.submit(generate, server, prompt, new_tokens + 2 * (i % 4), **body)
            for i, prompt in enumerate(prompts)
        ]
    replies = [reply.result() for reply in sent]
    for prompt, reply in zip(prompts, replies, strict=True):
        found = verdict(judge, prompt, reply)
        assert found.right, (prompt, found)
    return replies


@contextlib.contextmanager
def another_stream(server, **sampling):
    """A request that is decoding for as long as the block runs."""
    body = TEXT.generate_body(6000, **sampling)
    body |= {"return_logprob": False, "stream": True, "rid": uuid4().hex}
    with server.post("/generate", body, stream=True) as response, ThreadPoolExecutor(1) as reader:
        lines = response.iter_lines(chunk_size=None)
        next(lines)
        reader.submit(collections.deque, lines, 0)
        try:
            yield
        finally:
            server.post("/abort_request", {"rid": body["rid"]})


def assert_nothing_left_to_stock(server):
    counters = server.counters()
    assert counters["decode_steps"] > 0
    assert counters["stock_steps"] == 0
    assert counters["stock_steps_by_mode"] == {}
    assert "stock_reasons" not in counters["tower"]
    if counters["switches"]["SGLANG_MM_RESIDENT_MEDIA"] is not False:
        assert counters["media"]["enabled"] and "stock_reasons" not in counters["media"]


def pools(server):
    return server.log().count("MRoPE positions come from a pool")


def check_beams(server, judge, prompts, width=3, new_tokens=6):
    """One batch, so the searches surely share their decode steps."""
    bodies = [p.generate_body(new_tokens, beam_width=width, n=width) for p in prompts]
    batch = {name: [body[name] for body in bodies] for name in ("text", "image_data")}
    response = server.post("/generate", batch | {"sampling_params": bodies[0]["sampling_params"]})
    assert response.ok, response.text
    for prompt, reply in zip(prompts, response.json(), strict=True):
        beams, encoded = reply["meta_info"]["beam_results"], judge.encode(prompt)
        assert len({tuple(beam["output_ids"]) for beam in beams}) == width
        for beam in beams:
            tokens = beam["output_ids"]
            logprobs = judge.logprobs([encoded, tokens])[range(new_tokens), tokens]
            score = beam["meta_info"]["sequence_score"]
            assert abs(score - logprobs.mean().item()) < FP32_TOLERANCE


def check_session(server, judge, streaming):
    opened = server.post("/open_session", {"capacity_of_str_len": 4096, "streaming": streaming})
    session, history, rid = opened.json(), [], None
    for turn in (
        Prompt("abc", Image(56, 56, 5 + streaming), "eleven more"),
        Prompt("fifteen tokens."),
        Prompt("And", Image(112, 84, 7), "this?"),
        Prompt("Thanks"),
    ):
        reply = generate(server, turn, 4, session_params={"id": session, "rid": rid})
        history.append(judge.encode(turn))
        tokens, logprobs = generated(reply)
        lengths = (item["input_ids"].numel() if isinstance(item, dict) else 4 for item in history)
        assert reply["meta_info"]["prompt_tokens"] == sum(lengths)
        found = judge.verdict(history, tokens, logprobs)
        assert found.right, (turn, found)
        history.append(tokens)
        rid = reply["meta_info"]["id"]
    server.post("/close_session", {"session_id": session})
