"""What the benchmarks share."""

import ast
import base64
import hashlib
import io
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import BenchError
from ..records import Record, TaskName, explain
from .source import Source

# A one-token reply comes from prefill alone. Reasoning first puts decode steps before the answer.
INSTRUCTION = 'Reason step by step, then finish with a line "Answer: X", where X is {}.'


@dataclass(frozen=True)
class Image:
    """Sent as the data set stores it, with no decoding or resizing here."""

    data: bytes
    media_type: str

    @classmethod
    def from_cell(cls, data: bytes | None, column: str) -> "Image":
        import PIL.Image

        if data is None:
            raise ValueError(f"{column} is empty")
        try:
            with PIL.Image.open(io.BytesIO(data)) as image:
                # A camera's multi-picture file is a JPEG under a name that servers do not know.
                kind = "JPEG" if image.format == "MPO" else str(image.format)
        except (OSError, PIL.Image.DecompressionBombError):
            raise ValueError(f"{column} is not a readable image") from None
        return cls(data, f"image/{kind.lower()}")

    def url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"


@dataclass(frozen=True)
class Question:
    record: Record  # Without a response.
    prompt: list[str | Image]

    @property
    def id(self) -> str:
        return self.record.id

    @cached_property
    def prompt_sha256(self) -> str:
        digest = hashlib.sha256()
        for part in self.prompt:
            digest.update(part.encode() if isinstance(part, str) else part.data)
        return digest.hexdigest()

    def body(self) -> dict[str, Any]:
        """Plain text goes as a string, which every chat template takes."""
        parts = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": part.url()}}
            for part in self.prompt
        ]
        content = parts[0].get("text", parts) if len(parts) == 1 else parts
        return {"messages": [{"role": "user", "content": content}]}


@dataclass(frozen=True)
class Task:
    name: TaskName
    size: int
    subjects: tuple[str, ...]
    source: Source
    question: Callable[[dict[str, Any], int], Question]  # From a row and its index.
    numbers_match: Callable[[float, float], bool]  # (answer, key)
    phrases_match: Callable[[str, str], bool]

    def load(self, path: Path | None, limit: int | None) -> list[Question]:
        """The subjects take turns, so that any first N questions cover them evenly."""
        questions: dict[str, Question] = {}
        turn: dict[str, tuple[int, int]] = {}
        counts: Counter[str | None] = Counter()
        for index, (where, row) in enumerate(self.source.rows(path)):
            try:
                question = self.question(row, index)
                if question.id in questions:
                    raise ValueError(f"the id {question.id} appears twice")
            except (ValueError, TypeError) as error:
                raise BenchError(f"{where}: {explain(error)}") from None
            questions[question.id] = question
            subject = question.record.subject
            turn[question.id] = counts[subject], self.subjects.index(subject) if subject else 0
            counts[subject] += 1
        return sorted(questions.values(), key=lambda question: turn[question.id])[:limit]


def text_of(row: dict[str, Any], column: str) -> str:
    value = row[column]
    if type(value) in (int, float) and value == value:  # JSON writers unquote numbers; NaN is none.
        return str(value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{column} must be text, not {value!r}")
    return value.strip()


def keys_of(row: dict[str, Any], column: str) -> str | list[str]:
    """Several accepted answers may be stored as "['a', 'b']", whereas "[0, 1]" is one answer."""
    if isinstance(row[column], list):
        return row[column]
    answer = text_of(row, column)
    return (answer.startswith(("['", '["')) and string_list(answer)) or answer


def string_list(cell: object) -> list[str] | None:
    """Files hold lists in Python's syntax. `literal_eval` parses them and runs nothing."""
    if isinstance(cell, str):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # LaTeX reads as unknown escapes.
                cell = ast.literal_eval(cell.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return None
    return [str(item) for item in cell] if isinstance(cell, list) else None
