"""Pairs two runs question by question."""

import math
from collections.abc import Iterator

from tabulate import tabulate

from ..errors import BenchError
from .results import Run
from .scoring import Mark, Score
from .tasks import TASKS

ALPHA = 0.05
_MOST_UNPARSED = 0.9
_Z_95 = 1.959964


class Comparison:
    def __init__(self, a: Run, b: Run) -> None:
        if a.task != b.task:
            raise BenchError(f"{a.path} is a run of {a.task}, but {b.path} is of {b.task}")
        self._a, self._b = a, b
        marks_a, marks_b = (Score(TASKS[a.task], list(r.records.values())).marks for r in (a, b))
        self.pairs = {id_: (marks_a[id_], marks_b[id_]) for id_ in sorted(marks_a.keys() & marks_b)}
        if not self.pairs:
            raise BenchError(f"no question has a response in both {a.path} and {b.path}")
        for id_ in self.pairs:
            first, second = a.records[id_], b.records[id_]
            prompts = {first.prompt_sha256, second.prompt_sha256} - {None}
            if first.keys != second.keys or len(prompts) > 1:
                raise BenchError(f"{id_} has a different prompt or key in {a.path} and {b.path}")
        self.lost = sum(x.correct and not y.correct for x, y in self.pairs.values())
        self.gained = sum(y.correct and not x.correct for x, y in self.pairs.values())
        self.p_value = mcnemar(self.lost, self.gained)
        self.doubts = list(self._doubts())

    def _doubts(self) -> Iterator[str]:
        """Why finding no significant loss would prove nothing."""
        asked, total = self._a.records.keys() | self._b.records.keys(), len(self.pairs)
        for side, (name, run) in enumerate([("A", self._a), ("B", self._b)]):
            if failed := sum(record.response is None for record in run.records.values()):
                yield f"{failed} of {name}'s {len(run.records)} requests failed"
            if missing := len(asked) - len(run.records):
                yield f"{name} lacks {missing} of the {len(asked)} questions"
            unparsed = sum(pair[side].answer is None for pair in self.pairs.values())
            if unparsed >= _MOST_UNPARSED * total:
                yield f"{unparsed} of {name}'s {total} responses are unparsed"
        right = sum(a.correct for a, _ in self.pairs.values())
        if self.lost > self.gained and mcnemar(right, 0) >= ALPHA:
            yield f"A has only {right} right, and even losing them all would not be significant"

    @property
    def b_is_worse(self) -> bool:
        return self.p_value < ALPHA and self.lost > self.gained

    def report(self) -> str:
        """Markdown, with the verdict last."""
        a, b, total = self._a, self._b, len(self.pairs)
        changed = [
            (id_, _cell(" or ".join(a.records[id_].keys)), _show(x), _show(y))
            for id_, (x, y) in self.pairs.items()
            if x != y
        ]
        lines = []
        if changed:
            columns = ["Question", "Key", "A", "B"]
            lines += [tabulate(changed, columns, tablefmt="github", disable_numparse=True), ""]
        for side, (name, run) in enumerate([("A", a), ("B", b)]):
            marks = [pair[side] for pair in self.pairs.values()]
            correct, unparsed = sum(m.correct for m in marks), sum(not m.answer for m in marks)
            lines.append(f"{name}: {correct}/{total} correct, {unparsed} unparsed ({run.path})")
        if a.header and b.header:
            lines.append(f"settings: {'; '.join(a.header.differences(b.header)) or 'the same'}")
        if unpaired := len(a.records.keys() | b.records.keys()) - total:
            lines.append(f"left out, failed or missing in either run: {unpaired}")
        same_text = sum(a.records[i].response == b.records[i].response for i in self.pairs)
        low, high = interval(self.lost, self.gained, total)
        verdict = "no significant difference"
        if self.p_value < ALPHA:
            verdict = f"B is significantly {'worse' if self.b_is_worse else 'better'}"
        verdict += f" (exact McNemar test, p = {self.p_value:.3g})"
        if self.doubts:
            doubts = f"too little to judge: {'; '.join(self.doubts)}"
            verdict = f"{doubts}\n{verdict}" if self.b_is_worse else doubts
        lines += [
            f"identical responses: {same_text}/{total}",
            f"changed answers: {len(changed)}/{total} "
            f"({self.lost} right only in A, {self.gained} right only in B)",
            f"B - A: {100 * (self.gained - self.lost) / total:+.2f} points "
            f"(95% interval {100 * low:+.2f} to {100 * high:+.2f})",
            verdict,
        ]
        return "\n".join(lines)


def mcnemar(lost: int, gained: int) -> float:
    """The two-sided chance of so uneven a split, if a change is as likely to help as to hurt."""
    if lost == gained:
        return 1.0
    from scipy.stats import binomtest  # Takes a second, which scoring should not pay.

    return float(binomtest(lost, lost + gained).pvalue)


def interval(lost: int, gained: int, total: int) -> tuple[float, float]:
    """Bonett and Price's 95% interval for a difference of paired proportions."""
    down, up = (lost + 1) / (total + 2), (gained + 1) / (total + 2)
    margin = _Z_95 * math.sqrt((down + up - (up - down) ** 2) / (total + 2))
    return max(up - down - margin, -1.0), min(up - down + margin, 1.0)


def _show(result: Mark) -> str:
    if result.answer is None:
        return "(unparsed)"
    return _cell(result.answer) + (" (right)" if result.correct else "")


def _cell(text: str) -> str:
    text = "".join(c if c.isprintable() else " " for c in text)
    return (text if len(text) <= 40 else text[:37] + "...").replace("|", r"\|")
