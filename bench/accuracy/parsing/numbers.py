"""Finds the one number that a response gives as its answer."""

import math
import re
from dataclasses import dataclass

from .text import NEGATION, REFUSAL, plain, sentences, statements, visible

_SCALES = {"%": 0.01, "percent": 0.01, "thousand": 1e3, "million": 1e6, "billion": 1e9}
_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_SMALL = {word: float(value) for value, word in enumerate(_WORDS.split())}

_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}")
_NUMBER = re.compile(
    r"""(?<![\w.^/])(?<![\^_][{(-])(?<!\^[{(]-)     # Not part of a name, an index or a power.
    (?!(?:19|20)\d\d/\d)                            # 2019/20 is a season.
    (?P<sign>-)?[\u00a3\u20ac\u00a5]?
    (?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)
    (?:\ ?/\ ?(?P<divisor>\d+(?:\.\d+)?))?
    (?:(?:e|\ ?(?:\\times|\\cdot|[x*\u00d7])\ ?10\^[{(]?)(?P<exponent>[-+]?\d{1,3})(?!\d)[})]?)?
    (?:\ ?(?P<scale>%|(?:percent|thousand|million|billion)\b))?""",
    re.VERBOSE | re.IGNORECASE,
)
_RESULT_SIGN = re.compile(r"=|\u2248|\\approx|\b(?:is|are|was|were|be|equals?)\b")
_ASIDE = re.compile(r" \([^()]*\)|,? (?:because|since)\b.*")
_UNRESOLVED = re.compile(
    r" ?(?:(?:or|to|and) |[-+*x:,\u00d7] ?)-?\.?\d"
    r"| ?(?:\^ ?\{?-?\d|\\(?:sqrt|pi|times|cdot)|\u03c0)| \d+/\d"
)


@dataclass(frozen=True)
class Number:
    value: float
    scale: str = ""

    @property
    def readings(self) -> tuple[float, ...]:
        """As written, then scaled: keys give 12% as 12 or 0.12, depending on the question."""
        return (self.value, self.value * _SCALES[self.scale]) if self.scale else (self.value,)

    def __str__(self) -> str:
        return f"{self.value:.15g} {self.scale}".strip().replace(" %", "%")


def whole(text: str) -> Number | None:
    """The number, if the text is nothing else."""
    match = _NUMBER.fullmatch(_FRACTION.sub(r"\1/\2", plain(text)))
    return _convert(match) if match else None


def parse(response: str, *, cut_off: bool = False) -> Number | None:
    text = _FRACTION.sub(r"\1/\2", visible(response))
    for offset, claim in reversed(statements(text)):
        if cut_off and text[offset:].strip() == claim:
            continue  # "Answer: 12" may have been going to be 125.
        if REFUSAL.match(claim):
            return None
        if _NUMBER.search(claim) or _word(claim):
            return _result(claim, stated=True)
    return None if cut_off or not text else _result(sentences(text)[-1], stated=False)


def _result(sentence: str, *, stated: bool) -> Number | None:
    """The number that the sentence arrives at: the one after its last "=" or "is"."""
    sentence = _ASIDE.sub("", sentence)
    if stated and "=" not in sentence and (leading := _NUMBER.match(sentence)):
        return _settled(leading)
    if NEGATION.search(sentence) or re.search(
        r"\\(?:[dt]?frac|sqrt)(?!.*(?:=|\\approx))", sentence
    ):
        return None
    for tail in reversed(_RESULT_SIGN.split(sentence)[1:]):
        if match := _NUMBER.search(tail):
            return _settled(match)
    matches = list(_NUMBER.finditer(sentence))
    if len(matches) == 1:
        return _settled(matches[0])
    return _word(sentence)


def _settled(match: re.Match[str]) -> Number | None:
    """None for a hedge, a range or arithmetic left undone: "3 or 4", "3-4", "3 + 4"."""
    return None if _UNRESOLVED.match(match.string, match.end()) else _convert(match)


def _word(text: str) -> Number | None:
    value = _SMALL.get(text.strip(" .!").lower())
    return None if value is None else Number(value)


def _convert(match: re.Match[str]) -> Number | None:
    divisor = float(match["divisor"] or 1)
    value = float(
        f"{match['sign'] or ''}{match['digits'].replace(',', '')}e{match['exponent'] or 0}"
    )
    if not divisor or not math.isfinite(value):
        return None
    return Number(value / divisor, (match["scale"] or "").lower().replace("percent", "%"))
