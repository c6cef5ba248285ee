"""A user's own requests, from the file that the serving benchmark replays."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ... import replay
from ...errors import BenchError
from ..records import Record, explain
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


def load(path: Path, limit: int | None) -> list[Question]:
    questions: list[Question] = []
    for number, body in replay.read(path).items():
        keys = {"answer": body[replay.EXPECTED]} if replay.EXPECTED in body else {}
        try:
            if isinstance(keys.get("answer"), float):
                raise ValueError("put it in quotes, since 1.5 and 1.50 are different replies")
            record = Record(id=f"line {number}", question_type="open", **keys)
        except ValueError as error:
            raise BenchError(f'{path}, line {number}, "expected": {explain(error)}') from None
        request = {name: value for name, value in body.items() if name not in _OVERRIDDEN}
        questions.append(_Line(record, [], request))
    return questions[:limit]
