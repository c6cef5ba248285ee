"""Marks responses against their keys and reports the totals."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tabulate import tabulate

from .parsing import choices, numbers, phrases
from .records import Record
from .tasks import Task

_LISTED = 10


@dataclass(frozen=True)
class Mark:
    answer: str | None  # None if the response gives no single answer.
    correct: bool


def mark(task: Task | None, record: Record) -> Mark:
    """The key decides whether to look for a number or a phrase, but never which one."""
    assert record.response is not None, "a failed request has no mark"
    text, cut_off = record.response, record.finish_reason == "length"
    if task is None:  # A replay asks for the very text.
        reply = text.rpartition("</think>")[2].strip()
        return Mark(reply, reply in record.keys)
    if record.options:
        letter = choices.parse(text, record.options, cut_off=cut_off)
        return Mark(letter, letter in record.keys)

    values = [number.readings[0] for key in record.keys if (number := numbers.whole(key))]
    if values and (found := numbers.parse(text, cut_off=cut_off)):
        right = any(task.numbers_match(got, key) for got in found.readings for key in values)
        return Mark(str(found), right)

    words = [key for key in record.keys if not numbers.whole(key)]
    if words and (phrase := phrases.parse(text, cut_off=cut_off)):
        return Mark(phrase, any(task.phrases_match(phrase, key) for key in words))
    return Mark(None, False)


class Score:
    def __init__(self, task: Task | None, records: list[Record]) -> None:
        self.task = task
        self.failed = [record for record in records if record.response is None]
        self.answered = [record for record in records if record.response is not None]
        self.marks = {record.id: mark(task, record) for record in self.answered if record.keys}

    def report(self) -> str:
        """Markdown, with `correct: N/M` last."""
        lines = list(self._coverage(self.task)) if self.task else [f"replies: {len(self.answered)}"]
        if self.failed:
            lines.append(f"failed requests, not scored (run again to retry): {len(self.failed)}")
            for cause, _ in Counter(record.error for record in self.failed).most_common(_LISTED):
                labels = [record.label for record in self.failed if record.error == cause]
                lines.append(f"  {_some(labels)}: {cause}")
        if cut_off := [r.label for r in self.answered if r.finish_reason == "length"]:
            limit = "--max-tokens" if self.task else "their max_tokens, or else --max-tokens"
            lines.append(f"cut off by {limit}: {_some(cut_off)}")
        if self.task:
            unparsed = [id_ for id_, result in self.marks.items() if result.answer is None]
            lines.append(f"unparsed, scored as wrong: {_some(unparsed)}")
        if self.task or self.marks:
            lines.append(
                f"correct: {sum(m.correct for m in self.marks.values())}/{len(self.marks)}"
            )
        return "\n".join(lines)

    def _coverage(self, task: Task) -> Iterator[str]:
        if self.answered:
            yield self._table(task) + "\n"
        seen = {record.subject for record in self.answered + self.failed}
        if (total := len(self.answered) + len(self.failed)) != task.size:
            yield f"questions: {total}, where the full set has {task.size}"
        if absent := [subject for subject in task.subjects if subject not in seen]:
            yield f"subjects with no question: {_some(absent)}"

    def _table(self, task: Task) -> str:
        groups = {s: [r for r in self.answered if r.subject == s] for s in task.subjects}
        groups["Overall"] = self.answered
        rows = [self._row(name, records) for name, records in groups.items() if records]
        columns = ["Subject", "Responses", "Unparsed", "Correct", "Accuracy %"]
        return tabulate(rows, columns, tablefmt="github", floatfmt=".1f")

    def _row(self, name: str, records: Iterable[Record]) -> tuple[str, int, int, int, float]:
        marks = [self.marks[record.id] for record in records]
        correct = sum(result.correct for result in marks)
        unparsed = sum(result.answer is None for result in marks)
        return name, len(marks), unparsed, correct, 100 * correct / len(marks)


def _some(names: list[str]) -> str:
    listed = ", ".join(names[:_LISTED]) + (", ..." if len(names) > _LISTED else "")
    return f"{len(names)} ({listed})" if names else "0"
