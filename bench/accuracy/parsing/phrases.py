"""Finds the words that a response gives as its answer, and matches them with a key."""

import re

from .text import (
    NEGATION,
    is_conclusion,
    plain,
    sentences,
    statements,
    visible,
)


def parse(response: str, *, cut_off: bool = False) -> str | None:
    """The last statement of the answer; else the closing conclusion; else the opening sentence."""
    text = visible(response)
    if stated := statements(text):
        phrase = stated[-1][1]
    elif text and not cut_off:
        parts = sentences(text)
        phrase = parts[-1] if is_conclusion(parts[-1]) else parts[0]
    else:
        return None
    return phrase.strip(" .\"'") or None


def equals(phrase: str, key: str) -> bool:
    """But for case, markup, and the brackets and spacing of a list."""
    return _canonical(phrase) == _canonical(key)


def contains(phrase: str, key: str) -> bool:
    """Whether the phrase has the key as whole words, with no denial before it."""
    if equals(phrase, key):
        return True
    if re.fullmatch("[A-Z]", key):
        # A label in the figure: the only capital letter that stands alone and is not a word.
        return set(re.findall(r"(?!^A [a-z]|I [a-z])\b[A-Z]\b", phrase)) == {
            key
        } and not NEGATION.search(phrase)
    phrase = _canonical(phrase)
    match = re.search(rf"(?<!\w){re.escape(_canonical(key))}(?!\w)", phrase)
    return match is not None and not NEGATION.search(phrase, 0, match.start())


def _canonical(text: str) -> str:
    return re.sub(r" ?, ?", ",", plain(text).casefold().strip(" .\"'[]"))
