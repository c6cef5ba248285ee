"""ChartQA's test split, by relaxed accuracy."""

from typing import Any

from ..parsing import phrases
from ..records import Record
from .base import INSTRUCTION, Image, Question, Task, text_of
from .source import Source

_AUTHORS = ("human", "machine")  # Who wrote the question, in the order of the class labels.


def _question(row: dict[str, Any], index: int) -> Question:
    if row["human_or_machine"] not in (0, 1):
        raise ValueError(f"human_or_machine must be 0 or 1, not {row['human_or_machine']!r}")
    record = Record(
        id=f"test_{index}",
        subject=_AUTHORS[row["human_or_machine"]],
        question_type="open",
        answer=row["label"],
    )
    instruction = INSTRUCTION.format("one number without units, or as few words as possible")
    text = f"{text_of(row, 'query')}\n\n{instruction}"
    return Question(record, [Image.from_cell(row["image"], "image"), text])


def _within_five_percent(answer: float, key: float) -> bool:
    # The slack keeps binary rounding from failing an answer that is exactly 5% off.
    return abs(answer - key) <= (0.05 + 1e-12) * abs(key)


TASK = Task(
    name="chartqa",
    size=2500,
    subjects=_AUTHORS,
    source=Source(
        repo="HuggingFaceM4/ChartQA",
        folders=("data",),
        split="test",
        columns=("image", "query", "label", "human_or_machine"),
    ),
    question=_question,
    numbers_match=_within_five_percent,
    phrases_match=phrases.equals,
)
