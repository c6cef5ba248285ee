"""Sends requests to a real server and has Transformers judge the replies."""

from concurrent.futures import ThreadPoolExecutor

from bench.harness.judge import generated
from bench.harness.prompts import Image, Prompt

TEXT = Prompt("What is the capital of France?")
ONE_IMAGE = Prompt("Look:", Image(112, 112), "What is it?")
TWO_IMAGES = Prompt(Image(56, 140, 1), " or ", Image(168, 84, 2), "Which?")
MIXED = [
    ONE_IMAGE,
    TEXT,
    TWO_IMAGES,
    Prompt("Count: 1, 2,"),
    Prompt(Image(140, 140, 3), "Why?"),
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
    assert_nothing_left_to_stock(server)
    return replies


def assert_nothing_left_to_stock(server):
    counters = server.counters()
    assert counters["decode_steps"] > 0
    assert counters["stock_steps"] == 0
    assert counters["stock_steps_by_mode"] == {}
