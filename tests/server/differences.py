"""Draws pairs of request fields, and compares two servers' replies to them in every field.

Each request is sent beside a running stream. It is then sent again, and carried on, so that what
it left in the prefix cache is read too.
"""

import collections
import contextlib
import json
import math
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import requests

from bench.harness.prompts import Image, Prompt
from bench.harness.server import Server, serve
from sglang_mm_resident._switches import ATTENTION, MIXED, RUNS, SHARED

Body = dict[str, Any]

TOLERANCE = 2e-3  # in float32
_SCHEMA = {
    "type": "object",
    "properties": {"yes": {"type": "boolean"}, "word": {"type": "string", "maxLength": 6}},
    "required": ["yes", "word"],
    "additionalProperties": False,
}
# With no filter at all, SGLang's draw for a seed depends on the other rows of its batch.
_SAMPLED = {"temperature": 0.9, "sampling_seed": 5, "top_p": 0.999}
_SAMPLING: dict[str, Body] = {
    "seed": _SAMPLED,
    "filters": _SAMPLED | {"top_k": 20, "top_p": 0.8, "min_p": 0.02},
    "penalties": {"presence_penalty": 1.5, "frequency_penalty": 0.3, "repetition_penalty": 1.2},
    "bias": {"logit_bias": {"70": 4.0}},
    "stop": {"stop": ["ing", " the", "e", "A"]},
    "kept stop": {"stop": [".", "t"], "no_stop_trim": True},
    "stop_regex": {"stop_regex": "[a-m]{2}"},
    "stop tokens": {"stop_token_ids": list(range(20, 40)), "min_new_tokens": 10},
    "ignore_eos": {"ignore_eos": True},
    "one token": {"max_new_tokens": 1},
    "schema": {"json_schema": json.dumps(_SCHEMA)},
}
_LOGPROBS = {"return_logprob": True}
FIELDS: dict[str, Body] = {name: {"sampling_params": each} for name, each in _SAMPLING.items()} | {
    "stream": {"stream": True},
    "logprobs": _LOGPROBS,
    "top": _LOGPROBS | {"top_logprobs_num": 2, "token_ids_logprob": [5, 9]},
    "prompt logprobs": _LOGPROBS | {"logprob_start_len": 20},
    "hidden states": {"return_hidden_states": True},
    "priority": {"priority": 7},
    "salt": {"cache_salt": "tenant"},
}
# These count time, or depend on what else was being served.
_VOLATILE = ("id", "num_retractions", "cached_tokens", "weight_versions")
_CLOCKS = ("_ts", "_time", "latency", "throughput", "cached_tokens_details")
_CARRIED_ON = ("image_data", "cache_salt", "lora_path", "return_hidden_states")
_CACHED = "a cached token"
_OPENINGS = ("Once upon a time, ", "The capital of France is ", "def main(): ", "Dear Ann, ")

_FLAGS = ("--device", "cpu", "--enable-return-hidden-states", "--enable-priority-scheduling")
_SMALL_STEPS = ("--cuda-graph-max-bs-prefill", "100")
_ENV = {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
_OURS = _ENV | {switch.variable: "1" for switch in (ATTENTION, MIXED, RUNS)}
_UNMIXED = _ENV | {switch.variable: "0" for switch in (MIXED, RUNS, SHARED)}


class Comparison(NamedTuple):
    faults: list[str]
    ours: list[Any]  # as `replies` gives them
    counters: dict[str, Any]


def compare(
    model: Path, flags: Sequence[str], bodies: Sequence[Body], stock: bool, env: dict[str, str]
) -> Comparison:
    """Against stock SGLang, or else our server with SGLang's scheduling."""
    with serve(model, [*_FLAGS, *flags], env=_UNMIXED | env, stock=stock) as server:
        right = replies(server, bodies)
    with serve(model, [*_FLAGS, *flags, *_SMALL_STEPS], env=_OURS | env) as server:
        ours, counters = replies(server, bodies), server.counters()
    errors = [reply["error"] for turns in ours for reply in turns if "error" in reply]
    faults = errors or list(differences(ours, right))
    if not errors and sum(x["meta_info"]["cached_tokens"] > 0 for *_, x in ours) <= len(ours) / 2:
        faults.append("most later turns found nothing cached")
    if not counters["mixed"]["eager_steps"]:
        faults.append("no step was mixed")
    return Comparison(faults, ours, counters)


def draw(count: int, seed: int, fields: dict[str, Body] = FIELDS, scale: int = 9) -> list[Body]:
    """The fields take turns, each beside a random one. `scale` is how long prompts may be."""
    chance, names, bodies = random.Random(seed), list(fields), []
    for number in range(count):
        parts: list[str | Image] = [
            f"{seed}.{number} {'and so on, ' * chance.randint(scale // 2, scale)}"
        ]
        if number % 2:
            parts.append(
                Image(28 * chance.randint(2, scale), 28 * chance.randint(2, scale), number)
            )
        prompt = Prompt(*parts, chance.choice(_OPENINGS))
        body = prompt.generate_body(chance.randint(12, 40), ignore_eos=False)
        body["return_logprob"] = False
        for name in (names[number % len(names)], chance.choice(names)):
            sampling = body["sampling_params"] | fields[name].get("sampling_params", {})
            body |= fields[name] | {"sampling_params": sampling}
        sampling["min_new_tokens"] = min(
            sampling.get("min_new_tokens", 0), sampling["max_new_tokens"]
        )
        bodies.append(body)
    return bodies


def replies(server: Server, bodies: Sequence[Body], at_once: int = 4) -> list[Any]:
    """For each body: its reply, the same again, and a later turn's."""

    def converse(body: Body) -> list[Any]:
        first = _ask(server, body | {"return_prompt_token_ids": True})
        again = _ask(server, body | {"return_hidden_states": False})
        history = [*first.get("prompt_token_ids", []), *first.get("output_ids", []), 70, 71]
        later = Prompt().generate_body(2) | {"text": None, "input_ids": history}
        if body["image_data"]:
            later |= {"text": body["text"] + " And", "input_ids": None}
        later |= {name: body[name] for name in _CARRIED_ON if name in body}
        return [_with_cached_rows(reply) for reply in (first, again, _ask(server, later))]

    with another_stream(server), ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(converse, bodies))


def _with_cached_rows(reply: Body) -> Body:
    """Cached tokens have no hidden states, and how many are cached depends on who came first."""
    if states := reply.get("meta_info", {}).get("hidden_states"):
        states[0][:0] = [_CACHED] * reply["meta_info"]["cached_tokens"]
    return reply


def _ask(server: Server, body: Body) -> Body:
    response = server.post("/generate", body)
    if not response.ok:
        return {"status": response.status_code, "error": response.text}
    if not body.get("stream"):
        return response.json()
    *chunks, _ = (line[len("data: ") :] for line in response.iter_lines() if line)
    return json.loads(chunks[-1])  # each holds the reply so far


@contextlib.contextmanager
def another_stream(server: Server) -> Iterator[None]:
    """A request decodes for as long as the block runs."""
    body = Prompt("Count: 1, 2,").generate_body(300, stream_interval=20)
    body |= {"return_logprob": False, "stream": True}
    wanted = [True]

    def start() -> requests.Response:
        return server.post("/generate", body, stream=True)

    def follow(lines: Iterator[bytes]) -> None:
        collections.deque(lines, 0)
        while wanted:
            collections.deque(start().iter_lines(chunk_size=None), 0)

    next(lines := start().iter_lines(chunk_size=None))
    with ThreadPoolExecutor(1) as reader:
        following = reader.submit(follow, lines)
        try:
            yield
        finally:
            wanted.clear()
            server.post("/abort_request", {"abort_all": True})
    following.result()


def differences(ours: Any, right: Any, place: str = "") -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(right, dict):
        for name in sorted(ours.keys() | right.keys()):
            if name not in _VOLATILE and not name.endswith(_CLOCKS):
                yield from differences(ours.get(name), right.get(name), f"{place}.{name}")
    elif isinstance(ours, list) and isinstance(right, list):
        if len(ours) != len(right):
            yield f"{place} has {len(ours)} items, not {len(right)}"
            return
        for index, pair in enumerate(zip(ours, right, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif isinstance(ours, float) and isinstance(right, float):
        if not math.isclose(ours, right, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
            yield f"{place} is {ours}, not {right}"
    elif ours != right and _CACHED not in (ours, right):
        yield f"{place} is {ours!r:.150}, not {right!r:.150}"
