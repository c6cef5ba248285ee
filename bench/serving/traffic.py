"""Turns a workload and a seed into requests. Every server gets the same ones."""

import functools
import random
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import BenchError
from . import media, replay
from .presets import Workload

_SHAREGPT_CONTEXT = 4096


@dataclass(frozen=True)
class Request:
    prompt: str | list[dict[str, Any]]  # text for /generate, or messages for the chat route
    output_tokens: int
    text_tokens: int = 0  # the prompt's length without its media
    files: int = 0
    body: dict[str, Any] = field(default_factory=dict)  # the other fields


Conversation = list[Request]


@dataclass
class Traffic:
    model: str
    sharegpt: Path | None = None
    replayed: Sequence[dict[str, Any]] = ()
    _made: dict[tuple[Workload, int], list[Conversation]] = field(default_factory=dict)

    @functools.cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        try:  # SGLang's own generator trusts the model's code too.
            return AutoProcessor.from_pretrained(self.model, trust_remote_code=True)
        except (OSError, ValueError) as error:
            raise BenchError(
                f"cannot load the tokenizer of {self.model}: {error}\n"
                "For running servers, --model-path can name a local copy."
            ) from error

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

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

        with ThreadPoolExecutor(4) as pool:
            turns = list(pool.map(files, range(workload.requests)))
        random.seed(str(seed))  # SGLang draws its words from the global generator
        return [
            list(self._conversation(workload, turns[start : start + workload.turns]))
            for start in range(0, len(turns), workload.turns)
        ]

    def _conversation(
        self, workload: Workload, turns: list[dict[str, list[str]]]
    ) -> Iterator[Request]:
        """The earlier replies are made up too, so that no request depends on a server's answer."""
        from sglang.benchmark.datasets.common import gen_mm_prompt

        assert workload.output_tokens
        messages: list[dict[str, Any]] = []
        text_only: list[dict[str, Any]] = []
        sent: dict[str, list[str]] = {"image": [], "video": []}
        for turn in turns:
            text = gen_mm_prompt(self.tokenizer, None, workload.text_tokens)
            parts = [{"type": kind} for kind, urls in turn.items() for _ in urls]
            content = [*parts, {"type": "text", "text": text}] if parts else text
            messages.append({"role": "user", "content": content})
            text_only.append({"role": "user", "content": text})
            sent = {kind: urls + turn[kind] for kind, urls in sent.items()}
            yield Request(
                prompt=self._templated(messages),
                output_tokens=workload.output_tokens,
                text_tokens=len(self.tokenizer.encode(self._templated(text_only))),
                files=sum(map(len, sent.values())),
                body={f"{kind}_data": urls for kind, urls in sent.items() if urls},
            )
            reply = gen_mm_prompt(self.tokenizer, None, workload.output_tokens)
            for history in (messages, text_only):
                history.append({"role": "assistant", "content": reply})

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
        return [[Request(row.prompt, workload.output_tokens or row.output_len)] for row in rows]

    def _replay(self, workload: Workload, _: tuple[int, int]) -> list[Conversation]:
        conversations = []
        for entry in self.replayed[: workload.prompts]:
            body: dict[str, Any] = {**entry, "stream": True}
            body["stream_options"] = {"include_usage": True}
            lengths = [body.pop(name) for name in replay.LENGTH_FIELDS if name in body]
            length = lengths[0] if lengths else workload.output_tokens or 0
            conversations.append([Request(body.pop("messages"), length, body=body)])
        return conversations
