"""Finds the options that prose speaks for, when it never states an answer outright."""

import re
from collections.abc import Callable

from .text import NEGATION, is_conclusion, sentences

Options = dict[str, str]

HEADING = re.compile(r"(?:[-*] )?(?:Option )?(?:\(([A-Z])\)|([A-Z])(?:\)|:|\.(?! coli)))")
_LETTER = re.compile(
    r"(?<![\w)])\(([A-Z])\)"
    r"|\b(?i:option|choice|answer) ([A-Z])\b"
    r"|\b(?:is|by|in|be|[Ii]t's) ([A-Z])(?=\.?$)"
)
_CLAUSE_END = re.compile(
    r";|,? (?:but|while|whereas|however|because|although)\b|, (?:as|since|so(?! does| is)|which)\b"
)
_CONTRAST = re.compile(r"\b(?:rather than|instead of|as opposed to)\b.*|(?:,|\band) not\b.*")
# Stands for an option's text: a private-use character, so no other pattern can match in it.
_TOKEN = 0xE000


def favoured(text: str, options: Options) -> set[str]:
    """By their letters or, failing that, by their text."""
    # Hiding each option's text first keeps a "not" or a "(B)" inside it from counting.
    parts = sentences(_tokenize(text, options))

    def lettered(clause: str) -> set[str]:
        heading = HEADING.match(clause)
        found = [*_LETTER.findall(clause), heading.groups("") if heading else ()]
        return {"".join(groups) for groups in found} & options.keys()

    def quoted(clause: str) -> set[str]:
        return {letter for letter in options if _token(letter) in clause}

    return _weigh(parts, lettered) or _weigh(parts, quoted)


def _weigh(parts: list[str], named: Callable[[str], set[str]]) -> set[str]:
    """Among several options, a conclusion decides, or else the opening sentence."""
    found = [set().union(*map(named, _affirmed(sentence))) for sentence in parts]
    everything: set[str] = set().union(*found)
    if len(everything) <= 1:
        return everything
    for sentence, letters in zip(reversed(parts), reversed(found), strict=True):
        if letters and is_conclusion(sentence):
            return letters
    # An opening that starts with a label begins a review of the options in turn.
    return found[0] if found[0] and not HEADING.match(parts[0]) else everything


def _affirmed(sentence: str) -> list[str]:
    """The clauses that deny nothing."""
    clauses = (_CONTRAST.sub("", clause) for clause in _CLAUSE_END.split(sentence))
    return [clause for clause in clauses if not NEGATION.search(clause)]


def _tokenize(text: str, options: Options) -> str:
    """Replaces whole-word occurrences of the options, the longest first."""
    for option in sorted(dict.fromkeys(options.values()), key=len, reverse=True):
        if option and not re.fullmatch(r"\(?[A-Za-z]\)?", option):
            twins = [letter for letter in options if options[letter].lower() == option.lower()]
            pattern = rf"(?<![\w-])(?<!\d[.,/]){re.escape(option)}(?![\w-]|[.,/]\d)"
            text = re.sub(pattern, "".join(map(_token, twins)), text, flags=re.IGNORECASE)
    return text


def _token(letter: str) -> str:
    return chr(_TOKEN + ord(letter))
