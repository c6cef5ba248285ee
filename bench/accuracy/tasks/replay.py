"""A user's own requests, from the file that the serving benchmark replays."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ... import replay
from ...errors import BenchError
from ..records import Record, explain
from . import probes
from .base import Question

# SGLang gives token ids only through the last two. Texts would confuse a character's pieces.
_TRACED = {"logprobs": True, "top_logprobs": 5, "return_token_ids": True, "return_meta_info": True}
_OVERRIDDEN = (replay.EXPECTED, "temperature", "n", "stream", "stream_options")


@dataclass(frozen=True)
class _Line(Question):
    request: dict[str, Any]

    @cached_property
    def prompt_sha256(self) -> str:
        return hashlib.sha256(json.dumps(self.request, sort_keys=True).encode()).hexdigest()

    def body(self) -> dict[str, Any]:
        return self.request | _TRACED


def load(path: Path | None, limit: int | None, probing: bool) -> list[Question]:
    if not (path or probing):
        raise BenchError("give a file of requests, or --probes, or both")
    questions = _questions(path, replay.read(path))[:limit] if path else []
    return _questions(path, probes.entries() if probing else ()) + questions


def _questions(path: Path | None, entries: Iterable[replay.Entry]) -> list[Question]:
    questions: list[Question] = []
    for place, label, body in entries:
        keys = {"answer": body[replay.EXPECTED]} if replay.EXPECTED in body else {}
        try:
            if isinstance(keys.get("answer"), float):
                raise ValueError("put it in quotes, since 1.5 and 1.50 are different replies")
            options = replay.media_options(body)
            record = Record(
                id=place, name=label, question_type="open", media_options=options, **keys
            )
        except ValueError as error:
            raise BenchError(f'{path}, {place}, "expected": {explain(error)}') from None
        request = {name: value for name, value in body.items() if name not in _OVERRIDDEN}
        questions.append(_Line(record, [], request))
    return questions
