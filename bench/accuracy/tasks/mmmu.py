"""MMMU's validation split."""

import re
import string
from typing import Any

from ...errors import note
from ..parsing import phrases
from ..records import Record
from .base import INSTRUCTION, Image, Question, Task, keys_of, string_list, text_of
from .source import Source

SUBJECTS = (
    "Accounting", "Agriculture", "Architecture_and_Engineering", "Art", "Art_Theory",
    "Basic_Medical_Science", "Biology", "Chemistry", "Clinical_Medicine", "Computer_Science",
    "Design", "Diagnostics_and_Laboratory_Medicine", "Economics", "Electronics",
    "Energy_and_Power", "Finance", "Geography", "History", "Literature", "Manage", "Marketing",
    "Materials", "Math", "Mechanical_Engineering", "Music", "Pharmacy", "Physics", "Psychology",
    "Public_Health", "Sociology",
)  # fmt: skip

_IMAGE_COLUMNS = tuple(f"image_{number}" for number in range(1, 8))
_REFERENCE = re.compile(r"<image[ _]?(\d+)>")


def subject_of(id_: str) -> str:
    subject = id_.partition("_")[2].rpartition("_")[0]
    if subject not in SUBJECTS:
        raise ValueError(f"the id {id_!r} names no MMMU subject, as validation_Art_1 does")
    return subject


def _question(row: dict[str, Any], index: int) -> Question:
    id_, kind = text_of(row, "id"), text_of(row, "question_type").lower()
    lines = [text_of(row, "question")]
    options = None
    if kind == "multiple-choice":
        texts = string_list(row["options"])
        if texts is None:
            raise ValueError(f"options is not a list of plain values: {row['options']!r}")
        options = dict(zip(string.ascii_uppercase, texts, strict=False))
        lines += [f"({letter}) {text}" for letter, text in options.items()]
    wanted = "the letter of the right option" if options else "one number or a short phrase"
    lines += ["", INSTRUCTION.format(wanted)]
    record = Record(
        id=id_,
        subject=subject_of(id_),
        question_type=kind,  # type: ignore[arg-type]  # the record checks it
        answer=keys_of(row, "answer"),
        index2ans=options,
    )
    return Question(record, _with_images("\n".join(lines), row))


def _with_images(text: str, row: dict[str, Any]) -> list[str | Image]:
    """Puts each image right after its first mention, which stays as its label."""
    images = {
        number: Image.from_cell(row[column], column)
        for number, column in enumerate(_IMAGE_COLUMNS, start=1)
        if row[column] is not None
    }
    mentioned = _mentions(text)
    if absent := sorted(mentioned - images.keys()):
        note(f"warning: {row['id']} mentions image {absent[0]}, which the data set lacks")
    # An image that only the worked solution mentions could give the answer away.
    unplaced = images.keys() - mentioned - _mentions(row.get("explanation") or "")
    prompt: list[str | Image] = [images[number] for number in sorted(unplaced)]
    start = 0
    for mention in _REFERENCE.finditer(text):
        if image := images.pop(int(mention[1]), None):
            prompt += [text[start : mention.end()], image]
            start = mention.end()
    return [*prompt, text[start:]]


def _mentions(text: str) -> set[int]:
    return {int(number) for number in _REFERENCE.findall(text)}


def _numbers_match(answer: float, key: float) -> bool:
    """MMMU's two decimals, except that they may not make 0.001 equal to 0.004."""
    rounded = round(key, 2)
    return round(answer, 2) == rounded and (key == rounded or abs(answer - key) <= 0.05 * abs(key))


TASK = Task(
    name="mmmu",
    size=900,
    subjects=SUBJECTS,
    source=Source(
        repo="MMMU/MMMU",
        folders=SUBJECTS,
        split="validation",
        columns=("id", "question", "options", "answer", "question_type", "image_1"),
        images=_IMAGE_COLUMNS,
        others=("explanation", "img_type", "topic_difficulty", "subfield"),
    ),
    question=_question,
    numbers_match=_numbers_match,
    phrases_match=phrases.contains,
)
