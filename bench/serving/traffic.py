"""Turns a workload and a seed into requests. Every server gets the same ones."""

import functools
import itertools
import json
import operator
import os
import random
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import replay
from ..errors import BenchError
from . import media
from .presets import Workload

_SHAREGPT_CONTEXT = 4096


@dataclass(frozen=True)
class Request:
    route: str
    payload: bytes  # encoded before the clock runs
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
    replayed: Mapping[int, dict[str, Any]] = field(default_factory=dict)  # by line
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
        """No two workloads or seeds share a generated image, clip or text."""
        if (workload, seed) not in self._made:
            make = getattr(self, f"_{workload.source}")
            self._made[workload, seed] = make(workload, (zlib.crc32(workload.name.encode()), seed))
        return self._made[workload, seed]

    def forget(self, workload: Workload, seed: int) -> None:
        self._made.pop((workload, seed), None)

    def _generated(self, workload: Workload, seed: tuple[int, int]) -> list[Conversation]:
        def files(turn: int) -> dict[str, list[str]]:
            size, folder, frames = workload.size, workload.image_dir, workload.frames
            images = [media.image(size, (*seed, turn, n), folder) for n in range(workload.images)]
            clips = [media.clip(size, (*seed, turn), frames)] if frames else []
            return {"image": images, "video": clips}

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            turns = list(pool.map(files, range(workload.prompts * workload.turns)))
        draw = random.Random(str(seed))
        return [
            list(self._conversation(workload, turns[start : start + workload.turns], draw))
            for start in range(0, len(turns), workload.turns)
        ]

    def _conversation(
        self, workload: Workload, turns: list[dict[str, list[str]]], draw: random.Random
    ) -> Iterator[list[Request]]:
        """The earlier replies are made up too, so that no request depends on a server's answer."""

        def message(role: str, length: int, kinds: list[str]) -> tuple[Any, Any]:
            """With its media, and without. A processor's template may read only lists of parts."""
            text = self.tokenizer.decode(draw.choices(self._words, k=length))
            bare = text if self.processor is self.tokenizer else [{"type": "text", "text": text}]
            whole = [*({"type": kind} for kind in kinds), *bare] if kinds else bare
            return {"role": role, "content": whole}, {"role": role, "content": bare}

        assert workload.output_tokens
        history: list[tuple[Any, Any]] = []
        sent: dict[str, list[str]] = {"image": [], "video": []}
        for turn in turns:
            sent = {kind: urls + turn[kind] for kind, urls in sent.items()}
            data = {f"{kind}_data": urls for kind, urls in sent.items() if urls}
            requests: list[Request] = []
            asked: list[list[int]] = [[]]
            for _ in range(workload.questions):
                question = message("user", workload.text_tokens, [k for k in turn for _ in turn[k]])
                whole, bare = map(self._templated, map(list, zip(*history, question, strict=True)))
                tokens = self.tokenizer.encode(whole)
                shared = max(_common(tokens, other) for other in asked)
                asked.append(tokens)
                request = Request(
                    "/generate",
                    _native(whole, workload.output_tokens, workload.samples, **data),
                    output_tokens=workload.output_tokens * workload.samples,
                    text_tokens=len(self.tokenizer.encode(bare)),
                    unread_tokens=len(tokens) if data else 0,
                    own_tokens=len(tokens) - shared,
                )
                requests.append(request)
            yield requests
            history += [question, message("assistant", workload.output_tokens, [])]

    def _templated(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self.processor.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BenchError(f"the chat template of {self.model} failed: {error}") from error

    def _sharegpt(self, workload: Workload, seed: tuple[int, int]) -> list[Conversation]:
        from sglang.benchmark.datasets.sharegpt import sample_sharegpt_requests

        random.seed(str(seed))
        rows = sample_sharegpt_requests(
            str(self.sharegpt),
            workload.prompts,
            self.tokenizer,
            context_len=_SHAREGPT_CONTEXT,
            apply_chat_template=True,
        )
        if len(rows) < workload.prompts:
            raise BenchError(
                f"the data set gave only {len(rows)} prompts of a usable length, not "
                f"{workload.prompts}. Lower --num-prompts."
            )
        pairs = ((row.prompt, workload.output_tokens or row.output_len) for row in rows)
        return [[[Request("/generate", _native(text, length), length)]] for text, length in pairs]

    def _replay(self, workload: Workload, _: tuple[int, int]) -> list[Conversation]:
        conversations = []
        for line, entry in list(self.replayed.items())[: workload.prompts]:
            body = {"model": "default", "temperature": 0, "ignore_eos": True, **entry}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            body.pop(replay.EXPECTED, None)
            if not body.keys() & replay.LENGTH_FIELDS:
                body["max_completion_tokens"] = workload.output_tokens
            request = Request(replay.ROUTE, json.dumps(body).encode(), origin=f"line {line}")
            conversations.append([[request]])
        return conversations


def _common(first: list[int], second: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _native(text: str, length: int, samples: int = 1, **data: list[str]) -> bytes:
    """/generate reports the prompt's length as the model saw it, and counts every token."""
    sampling = {"temperature": 0, "max_new_tokens": length, "ignore_eos": True, "n": samples}
    return json.dumps({"text": text, "sampling_params": sampling, "stream": True, **data}).encode()
