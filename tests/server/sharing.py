"""Many questions about two images, sent to a real server at once."""

import contextlib
import json

from bench.harness.judge import generated
from bench.harness.prompts import Image, Prompt


def questions(count, side, words, seed=0):
    """Two groups behind one preamble, and a request that shares nothing."""
    preamble = f"{seed} Read with care. " * words
    prompts = [
        Prompt(preamble, Image(side, side, seed + i % 2), f"{chr(65 + i)}: what is {i}?")
        for i in range(count)
    ]
    return [*prompts, Prompt(f"{seed}?", Image(side // 2, side // 2, seed + 2), "Unrelated")]


def ask_together(server, judge, prompts, new_tokens, **extra):
    """Lengths differ, so groups shrink and dissolve. Returns how many tokens were prefilled."""
    bodies = [p.generate_body(new_tokens + 2 * (i % 5)) for i, p in enumerate(prompts)]
    batch = {name: [body[name] for body in bodies] for name in ("text", "image_data")}
    batch["sampling_params"] = [body["sampling_params"] for body in bodies]
    response = server.post("/generate", batch | {"return_logprob": True} | extra)
    assert response.ok, response.text
    for prompt, reply in zip(prompts, response.json(), strict=True):
        found = judge.verdict([judge.encode(prompt)], *generated(reply))
        assert found.right, (prompt.parts[-1], found)
    infos = [reply["meta_info"] for reply in response.json()]
    return sum(info["prompt_tokens"] - info["cached_tokens"] for info in infos)


@contextlib.contextmanager
def decoding(server, judge, prompts):
    """All decode from before the block until after it, and are then cut short and judged."""
    with contextlib.ExitStack() as held:
        streams = []
        for prompt in prompts:
            body = prompt.generate_body(600) | {"return_logprob": False, "stream": True}
            lines = held.enter_context(server.post("/generate", body, stream=True)).iter_lines()
            events = (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
            next(events)
            streams.append(events)
        yield
        server.post("/abort_request", {"abort_all": True})
        for prompt, events in zip(prompts, streams, strict=True):
            tokens = max((event["output_ids"] for event in events), key=len)
            found = judge.verdict([judge.encode(prompt)], tokens, None)
            assert len(tokens) > 1 and found.right, (prompt.parts[-1], found)


def about_a_page(seed, count):
    """1,024 tokens of image, then enough text that the prompt's last state is of no use."""
    page = Image(1024, 1024, seed)
    return [Prompt(f"{seed}", page, f"{chr(65 + i)}: what is {i}? " * 6) for i in range(count)]
