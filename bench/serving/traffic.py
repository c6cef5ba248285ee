"""Turns a workload and a seed into requests. Every server gets the same ones."""

import functools
import itertools
import os
import random
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .. import replay
from ..errors import BenchError
from ..prefixes import common_length
from . import media
from .presets import FORMS, NATIVE, Workload

_SHAREGPT_CONTEXT = 4096
_Json = dict[str, Any]


@dataclass(frozen=True)
class Request:
    route: str
    body: _Json
    output_tokens: int | None = None  # of all its samples, where it cannot stop sooner
    origin: str = ""
    text_tokens: int = 0  # the prompt's length without its media
    unread_tokens: int = 0  # its length with their placeholders alone; 0 if it has none
    own_tokens: int = 0  # those after the longest prefix that an earlier question has too


Conversation = list[list[Request]]  # its turns, each with the requests that are sent at once


@dataclass
class Traffic:
    model: str
    sharegpt: Path | None = None
    replayed: Sequence[replay.Entry] = ()
    salt: int = 0
    _made: dict[tuple[Workload, int], list[Conversation]] = field(default_factory=dict)

    @functools.cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        try:  # SGLang's load generator trusts the model's code too.
            return AutoProcessor.from_pretrained(self.model, trust_remote_code=True)
        except (OSError, ValueError) as error:
            raise BenchError(
                f"cannot load the tokenizer of {self.model}: {error}\n"
                "For running servers, --model-path can name a local copy."
            ) from error

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @functools.cached_property
    def _words(self) -> list[int]:
        """No added token: in any family, one may stand for an image."""
        added = self.tokenizer.get_added_vocab().values()
        return sorted({*self.tokenizer.get_vocab().values()} - {*added})

    def of(self, workload: Workload, seed: int) -> list[Conversation]:
        """No two workloads, seeds or salts share a generated image, clip or text."""
        if (workload, seed) not in self._made:
            self._made[workload, seed] = getattr(self, f"_{workload.source}")(workload, seed)
        return self._made[workload, seed]

    def forget(self, workload: Workload, seed: int) -> None:
        self._made.pop((workload, seed), None)

    def _key(self, workload: Workload, seed: int) -> tuple[int, int]:
        return zlib.crc32(workload.name.encode(), self.salt), seed

    def _generated(self, workload: Workload, seed: int) -> list[Conversation]:
        def files(turn: int, size: media.Size) -> list[_Json]:
            made = [
                ("image_url", media.image(size, (*key, turn, n), workload.image_dir, workload.text))
                for n in range(workload.images)
            ]
            if workload.frames:
                made.append(("video_url", media.clip(size, (*key, turn), workload.frames)))
            return [{"type": kind, kind: {"url": url}} for kind, url in made]

        key, count = self._key(workload, seed), workload.prompts * workload.turns
        sides = zip(workload.size, workload.largest or workload.size, strict=True)
        widths, heights = (_spread(*ends, count, (seed, n)) for n, ends in enumerate(sides, 1))
        draw = random.Random(str(key))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            made = pool.map(files, range(count), zip(widths, heights, strict=True))
            turns = zip(made, _lengths(workload, seed), strict=True)
            return [
                list(self._conversation(workload, itertools.islice(turns, workload.turns), draw))
                for _ in range(workload.prompts)
            ]

    def _conversation(
        self, workload: Workload, turns: Iterator[tuple[list[_Json], int]], draw: random.Random
    ) -> Iterator[list[Request]]:
        """The earlier replies are made up too, so that no request depends on a server's answer."""

        def message(role: str, length: int, files: list[_Json]) -> _Json:
            text = self.tokenizer.decode(draw.choices(self._words, k=length))
            parts = [*files, {"type": "text", "text": text}] if text else files
            return {"role": role, "content": parts if files else text}

        history: list[_Json] = []
        for files, length in turns:
            requests: list[Request] = []
            asked: list[list[int]] = [[]]
            for _ in range(workload.questions):
                messages = [*history, message("user", workload.text_tokens, files)]
                whole, bare = (self._templated(messages, marked) for marked in (True, False))
                tokens = self.tokenizer.encode(whole)
                shared = max(common_length(tokens, other) for other in asked)
                asked.append(tokens)
                body = _chat(workload, {"messages": messages, "n": workload.samples}, length)
                request = Request(
                    workload.route,
                    _native(body, whole) if workload.route == NATIVE else body,
                    output_tokens=length * workload.samples if workload.fixed_length else None,
                    text_tokens=len(self.tokenizer.encode(bare)),
                    unread_tokens=len(tokens) if files else 0,
                    own_tokens=len(tokens) - shared,
                )
                requests.append(request)
            yield requests
            history = [*messages, message("assistant", length, [])]

    def _templated(self, messages: list[_Json], marked: bool) -> str:
        """With a placeholder for each file if `marked`. A processor's may read only lists."""

        def content(given: str | list[_Json]) -> str | list[_Json]:
            if isinstance(given, str):
                plain = self.processor is self.tokenizer
                return given if plain else [{"type": "text", "text": given}]
            kinds = [part["type"].removesuffix("_url") for part in given if "text" not in part]
            return [{"type": kind} for kind in kinds] * marked + [p for p in given if "text" in p]

        chat = [each | {"content": content(each["content"])} for each in messages]
        try:
            return self.processor.apply_chat_template(
                chat, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BenchError(f"the chat template of {self.model} failed: {error}") from error

    def _sharegpt(self, workload: Workload, seed: int) -> list[Conversation]:
        from sglang.benchmark.datasets.sharegpt import sample_sharegpt_requests

        random.seed(str(self._key(workload, seed)))
        rows = sample_sharegpt_requests(
            str(self.sharegpt), workload.prompts, self.tokenizer, context_len=_SHAREGPT_CONTEXT
        )
        if len(rows) < workload.prompts:
            raise BenchError(
                f"the data set gave only {len(rows)} prompts of a usable length, not "
                f"{workload.prompts}. Lower --num-prompts."
            )
        lengths = _lengths(workload, seed) or [row.output_len for row in rows]
        conversations = []
        for row, length in zip(rows, lengths, strict=True):
            body = _chat(workload, {"messages": [{"role": "user", "content": row.prompt}]}, length)
            expected = length if workload.fixed_length else None
            conversations.append([[Request(replay.ROUTE, body, expected)]])
        return conversations

    def _replay(self, workload: Workload, seed: int) -> list[Conversation]:
        lines = zip(self.replayed, _lengths(workload, seed), strict=False)
        return [
            [[Request(replay.ROUTE, _chat(workload, entry.body, length), origin=entry.label)]]
            for entry, length in lines
        ]


def _spread(least: int, most: int, count: int, seed: tuple[int, int]) -> list[int]:
    """Evenly spaced and shuffled, so that every round and form has the same total."""
    values = np.linspace(least, most, count).round().astype(int)
    return np.random.default_rng(seed).permutation(values).tolist()


def _lengths(workload: Workload, seed: int) -> list[int]:
    if not (least := workload.output_tokens):
        return []
    most = workload.longest_output or least
    return _spread(least, most, workload.prompts * workload.turns, (seed, 0))


def _chat(workload: Workload, given: _Json, length: int) -> _Json:
    body = {"temperature": 0, "ignore_eos": True} | given | FORMS[workload.form]
    body.pop(replay.EXPECTED, None)
    body.pop("stream_options", None)
    if not body.keys() & replay.LENGTH_FIELDS:
        body["max_completion_tokens"] = length
    if workload.stream:  # A chunk may hold several tokens, so each must bring its count.
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    return body | {"stream": workload.stream}


def _native(chat: _Json, text: str) -> _Json:
    """A greedy, streamed chat for /generate, which tells each sample's cached tokens."""
    sampling = {name: chat[name] for name in ("temperature", "ignore_eos", "n")}
    sampling["max_new_tokens"] = chat["max_completion_tokens"]
    images = [p["image_url"]["url"] for p in chat["messages"][0]["content"] if "image_url" in p]
    return {"text": text, "image_data": images, "sampling_params": sampling, "stream": True}
