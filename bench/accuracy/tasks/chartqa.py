"""ChartQA's test split, by relaxed accuracy."""

from typing import Any

from ..parsing import phrases
from ..records import Record
from .base import INSTRUCTION, Image, Question, Task, keys_of, text_of
from .source import Source

_AUTHORS = ("human", "machine")  # Who wrote the question, in the order of the class labels.
_LABELS = {"0": 0, "human": 0, "human_test": 0, "1": 1, "machine": 1, "augmented_test": 1}


def _question(row: dict[str, Any], index: int) -> Question:
    if (author := str(row["human_or_machine"]).lower().removesuffix(".0")) not in _LABELS:
        raise ValueError(f"human_or_machine must be one of {', '.join(_LABELS)}, not {author!r}")
    record = Record(
        id=f"test_{index}",
        subject=_AUTHORS[_LABELS[author]],
        question_type="open",
        answer=keys_of(row, "label"),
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
        images=("image",),
        aliases={"question": "query", "answer": "label", "type": "human_or_machine"},  # lmms-lab's
    ),
    question=_question,
    numbers_match=_within_five_percent,
    phrases_match=phrases.equals,
)
