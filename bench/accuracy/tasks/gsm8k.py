"""GSM8K's test split. It has no images, so it suits MoE language models."""

import math
from functools import partial
from typing import Any

from ..parsing import numbers, phrases
from ..records import Record
from .base import INSTRUCTION, Question, Task, text_of
from .source import Source


def _question(row: dict[str, Any], index: int) -> Question:
    _, separator, key = text_of(row, "answer").rpartition("####")
    if not (separator and numbers.whole(key)):
        raise ValueError("answer must end with '#### NUMBER'")
    record = Record(id=f"test_{index}", question_type="open", answer=key)
    return Question(record, [f"{text_of(row, 'question')}\n\n{INSTRUCTION.format('one number')}"])


TASK = Task(
    name="gsm8k",
    size=1319,
    subjects=(),
    source=Source(
        repo="openai/gsm8k", folders=("main",), split="test", columns=("question", "answer")
    ),
    question=_question,
    numbers_match=partial(math.isclose, rel_tol=1e-12),
    phrases_match=phrases.equals,
)
