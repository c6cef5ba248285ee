"""Pairs two runs question by question."""

import math
import re
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from ..errors import BenchError
from ..prefixes import common_length
from ..replay import OPTIONS_DIFFER
from . import exercised, partings
from .results import Run
from .scoring import Mark, mark
from .tasks import TASKS

ALPHA = 0.05
_MOST_UNPARSED = 0.9
_CONTEXT = 12  # characters shown before two replies part
_Z_95 = 1.959964
_MEANT = (
    "note: we read clips, and images with transparency, 16 bits or a colour profile, otherwise "
    "than stock does. If the table's requests hold such files, replay them on ours with "
    "SGLANG_MM_RESIDENT_MEDIA=0 to judge the rest."
)


class Comparison:
    def __init__(self, a: Run, b: Run, floor: Run | None = None, same: bool = False) -> None:
        self._a, self._b, self._ids, self._same = a, b, _paired(a, b), same
        task = TASKS.get(a.task)
        records = {id_: (a.records[id_], b.records[id_]) for id_ in self._ids}
        self.pairs = {i: (mark(task, x), mark(task, y)) for i, (x, y) in records.items() if x.keys}
        self.lost = sum(x.correct and not y.correct for x, y in self.pairs.values())
        self.gained = sum(y.correct and not x.correct for x, y in self.pairs.values())
        self.p_value = mcnemar(self.lost, self.gained)
        self.partings = {} if task else {i: partings.between(*pair) for i, pair in records.items()}
        self.floor = _floor(a, floor) if floor else {}
        self.limit = partings.limit(self.floor.values())
        self.far = partings.beyond(self.partings, self.limit)
        self.noise_limit = partings.noise_limit(self.floor)
        self.noisy = partings.noise(self.partings) > self.noise_limit
        self.faults, self.doubts = list(self._faults()), list(self._doubts())

    def _faults(self) -> Iterator[str]:
        if self.p_value < ALPHA and self.lost > self.gained:
            yield f"B is significantly worse (exact McNemar test, p = {self.p_value:.3g})"
        advice = "" if self.floor else "; --floor measures A's own rounding"
        if self.far:
            yield f"{len(self.far)} of B's replies differ by more than rounding explains{advice}"
        if self.noisy:
            yield f"on average, B's logits differ by more than rounding explains{advice}"
        if overruns := sum(each.overruns for each in self.partings.values()):
            yield f"{overruns} replies have the same tokens in both runs, but end differently"
        parted = sum(not each.same for each in self.partings.values())
        if self._same and (changed := parted or sum(x != y for x, y in self.pairs.values())):
            yield f"{changed} answers changed, and --same allows none"

    def _doubts(self) -> Iterator[str]:
        """Why finding no fault would prove nothing."""
        asked, total = self._a.records.keys() | self._b.records.keys(), len(self.pairs)
        for side, (name, run) in enumerate([("A", self._a), ("B", self._b)]):
            if failed := sum(record.response is None for record in run.records.values()):
                yield f"{failed} of {name}'s {len(run.records)} requests failed"
            if missing := len(asked) - len(run.records):
                yield f"{name} lacks {missing} of the {len(asked)} questions"
            unparsed = sum(pair[side].answer is None for pair in self.pairs.values())
            if total and unparsed >= _MOST_UNPARSED * total:
                yield f"{unparsed} of {name}'s {total} responses are unparsed"
        right = sum(a.correct for a, _ in self.pairs.values())
        if self.lost > self.gained and mcnemar(right, 0) >= ALPHA:
            yield f"A has only {right} right, and even losing them all would not be significant"

        if blind := sum(not (x.same or x.token or x.overruns) for x in self.partings.values()):
            yield f"{blind} replies part where neither run has log-probs"
        if self.floor and _one_stock_server(self._a, self._b):
            yield "B is a third run of stock; stop that server before starting ours on its port"

    def report(self) -> str:
        """Markdown, with the verdict last."""
        a, b, lines = self._a, self._b, []
        if a.header and b.header:
            lines.append(f"settings: {'; '.join(a.header.differences(b.header)) or 'the same'}")
        if unpaired := len(a.records.keys() | b.records.keys()) - len(self._ids):
            lines.append(f"left out, failed or missing in either run: {unpaired}")
        if b.exercised and b.header and b.header.server:
            lines += exercised.describe(b.exercised, b.header.server.features or [])
        verdicts = []
        if self.partings:
            lines += self._tokens()
            verdicts.append("no difference beyond rounding")
        else:
            same = sum(a.records[i].response == b.records[i].response for i in self._ids)
            lines.append(f"identical responses: {same}/{len(self._ids)}")
        if self.pairs:
            lines += self._answers()
            found = (
                "B is significantly better" if self.p_value < ALPHA else "no significant difference"
            )
            verdicts.append(f"{found} (exact McNemar test, p = {self.p_value:.3g})")
        doubts = [f"too little to judge: {'; '.join(self.doubts)}"] if self.doubts else []
        return "\n".join(lines + (doubts + self.faults or ["; ".join(verdicts)]))

    def _tokens(self) -> Iterator[str]:
        rows = []
        for id_, each in sorted(self.partings.items(), key=lambda item: -item[1].distance):
            texts = [run.records[id_].response or "" for run in (self._a, self._b)]
            start = max(0, common_length(*texts) - _CONTEXT)
            margin = f"{each.margin:.3f}" if each.token else "-"
            if not each.same or id_ in self.far:
                cells = (_cell(text[start:]) for text in texts)
                label = _cell(self._a.records[id_].label, 60)
                rows.append((label, each.token or "-", *cells, margin, f"{each.drift:.3f}"))
        yield from _table(rows, ["Request", "Parts at token", "A", "B", "Margin", "Drift before"])
        for name, found in (("B", self.partings), ("the floor", self.floor)):
            if found:
                same, noise = sum(x.same for x in found.values()), partings.noise(found)
                far = max(x.distance for x in found.values())
                yield (
                    f"identical replies of A and {name}: {same}/{len(found)} "
                    f"({same / len(found):.1%}); largest margin or drift {far:.3f}; "
                    + (f"mean shift {noise:.3f}" if noise else "too few shifts for a mean")
                )
        yield f"limits for rounding: {self.limit:.3f}, and {self.noise_limit:.3f} for the mean"
        beyond = self.partings if self.noisy else self.far
        if beyond and _reads_media(self._a) != _reads_media(self._b):
            options = {name for i in beyond for name in self._b.records[i].media_options}
            names = ", ".join(sorted(options))
            yield f"note: requests set {names}; {OPTIONS_DIFFER}" if options else _MEANT

    def _answers(self) -> Iterator[str]:
        total = len(self.pairs)
        changed = [
            (record.label, " or ".join(record.keys), x, y)
            for id_, (x, y) in self.pairs.items()
            if x != y and (record := self._a.records[id_])
        ]
        rows = [(_cell(name, 60), _cell(key), _show(x), _show(y)) for name, key, x, y in changed]
        yield from _table(rows, ["Question", "Key", "A", "B"])
        for side, (name, run) in enumerate([("A", self._a), ("B", self._b)]):
            marks = [pair[side] for pair in self.pairs.values()]
            correct, unparsed = sum(m.correct for m in marks), sum(not m.answer for m in marks)
            yield f"{name}: {correct}/{total} correct, {unparsed} unparsed ({run.path})"
        low, high = interval(self.lost, self.gained, total)
        yield (
            f"changed answers: {len(changed)}/{total} "
            f"({self.lost} right only in A, {self.gained} right only in B)\n"
            f"B - A: {100 * (self.gained - self.lost) / total:+.2f} points "
            f"(95% interval {100 * low:+.2f} to {100 * high:+.2f})"
        )


def _paired(a: Run, b: Run) -> list[str]:
    """The questions that both answered."""
    if a.task != b.task:
        raise BenchError(f"{a.path} is a run of {a.task}, but {b.path} is of {b.task}")
    ids = []
    for id_ in sorted(a.records.keys() & b.records.keys()):
        first, second = a.records[id_], b.records[id_]
        if (
            first.keys != second.keys
            or len({first.prompt_sha256, second.prompt_sha256} - {None}) > 1
        ):
            raise BenchError(f"{id_} has a different prompt or key in {a.path} and {b.path}")
        if None not in (first.response, second.response):
            ids.append(id_)
    if not ids:
        raise BenchError(f"no question has a response in both {a.path} and {b.path}")
    return ids


def _floor(a: Run, again: Run) -> dict[str, partings.Parting]:
    if a.task != "replay" or not (a.header and again.header):
        raise BenchError("--floor is for runs of `accuracy replay`")
    if changes := a.header.differences(again.header):
        raise BenchError(f"{again.path} is no second run of A's server: {'; '.join(changes)}")
    return {i: partings.between(a.records[i], again.records[i]) for i in _paired(a, again)}


def _reads_media(run: Run) -> bool:
    return bool(run.header and run.header.server and "media" in (run.header.server.features or ()))


def _one_stock_server(a: Run, b: Run) -> bool:
    if not (a.header and b.header and a.header.server) or b.header.mm_resident:
        return False
    return a.header.server.sglang_version is not None and a.header.server == b.header.server


def _table(rows: Sequence[Sequence[object]], columns: list[str]) -> list[str]:
    return ["", tabulate(rows, columns, "github", disable_numparse=True), ""] if rows else []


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


def _cell(text: str, most: int = 40) -> str:
    text = "".join(c if c.isprintable() else " " for c in text)
    return re.sub(r"[|<[\\]", r"\\\g<0>", text if len(text) <= most else text[: most - 3] + "...")
