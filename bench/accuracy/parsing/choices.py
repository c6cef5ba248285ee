"""Finds the option that a response chooses. The strongest kind of evidence present decides."""

import re

from . import mentions, numbers
from .mentions import HEADING, Options
from .text import REFUSAL, plain, sentences, statements, visible

_FILLER = (
    r"(?:(?i:clearly|definitely|indeed|most likely|likely|probably|therefore|thus"
    r"|the|either|both|options?|choices?|letter),? )*"
)
_LABEL = r"[(\[{\"']?([A-Z])(?![\w\u00b0+=^-]|'\w)[)\]}\"']?"
_LEADING = re.compile(rf"[-:> \[]*{_FILLER}{_LABEL}")
# "B and C" names two options; "B, and C is wrong" begins a remark on the second.
_NO_REMARK = r"(?![)\]]? (?:is|are|was|would|does|has)\b)"
_FURTHER = re.compile(rf"(?:,? (?:and|or|&) |, ?| ?/ ?){_FILLER}(?!I [a-z]){_LABEL}{_NO_REMARK}")
_ALONE = re.compile(rf"{_FILLER}[(\[\"']?([A-Za-z])[)\]\"']?[.:!]?")
# The article or the pronoun, or the first word of "E. coli".
_WORD = re.compile(
    r"[AI] (?!(?:because|since|as|is|and|or|which|based|given|with)\b)[a-z]|E\. coli"
)
_DENIED = re.compile(r" is (?:not|incorrect|wrong)\b")
_SUBJECT = r"(?:\(([A-Z])\)[^().,;\n]{0,40}?|\b([A-Z])) (?:is|would be) "
_CROWNED = re.compile(_SUBJECT + r"the (?:(?:correct|right|best|final) )?(?:answer|choice)\b")
_ENDORSED = re.compile(
    _SUBJECT + r"(?:correct\b|the (?:correct|right|best) o|(?:the )?(?:closest|most likely))"
)


def parse(response: str, options: Options, *, cut_off: bool = False) -> str | None:
    text = visible(response)
    options = {letter: plain(option).rstrip(".") for letter, option in options.items()}
    chosen = _stated(text, options)
    # Unfinished reasoning mentions options that it has not chosen.
    if chosen is None and not cut_off:
        chosen = _bare(text, options) or mentions.favoured(text, options)
    if chosen and len(chosen) == 1 and chosen <= options.keys():
        return chosen.pop()
    return None


def _stated(text: str, options: Options) -> set[str] | None:
    """What the last statement of the answer names, or None to look for weaker evidence."""
    stated = statements(text)
    crowned = [(match.start(), match[1] or match[2]) for match in _CROWNED.finditer(text)]
    for _, claim in sorted(stated + crowned, reverse=True):
        if (letters := _claimed(claim, options)) or REFUSAL.match(claim):
            return letters
    # Weaker, because an explanation may call several statements correct.
    if endorsed := {m[1] or m[2] for m in _ENDORSED.finditer(text)} & options.keys():
        return endorsed
    ends_on_no_option = stated and text.rstrip(".}").endswith(stated[-1][1].rstrip(".}"))
    return set() if ends_on_no_option else None


def _claimed(claim: str, options: Options) -> set[str]:
    if letters := _nothing_but(claim, options):
        return letters
    if (label := _LEADING.match(claim)) and not _WORD.match(claim):
        letters, end = {label[1]}, label.end()
        while label := _FURTHER.match(claim, end):
            letters, end = letters | {label[1]}, label.end()
        if letters & options.keys() and not _DENIED.match(claim, end):
            return letters | set(re.findall(rf" (?:or|and) \(([A-Z])\){_NO_REMARK}", claim[end:]))
    return mentions.favoured(claim, options)


def _nothing_but(text: str, options: Options) -> set[str]:
    """The text is one letter, or an option's whole text or value."""
    alone = _ALONE.fullmatch(text)
    if alone and alone[1] in options:
        return {alone[1]}
    text = text.rstrip(".")
    if verbatim := {letter for letter, option in options.items() if option and option == text}:
        return verbatim
    value = numbers.whole(text)
    equal = {
        letter
        for letter, option in options.items()
        if (text and option.casefold() == text.casefold())
        or (value and value == numbers.whole(option))
    }
    return equal or ({alone[1].upper()} if alone else set())


def _bare(text: str, options: Options) -> set[str]:
    """An answer alone on the last or first line, or an opening label with its option's text."""
    lines = text.split("\n")
    if len(lines) == 1 and (letters := _nothing_but(text, options)):
        return letters
    for line in (lines[-1], lines[0]):
        if (alone := _ALONE.fullmatch(line)) and alone[1] in options and line[-1] != ":":
            return {alone[1]}
    heads = [head for line in lines if (head := HEADING.match(line))]
    if len(heads) == 1 and HEADING.match(text):
        letter = heads[0][1] or heads[0][2]
        rest = lines[0][heads[0].end() :].strip(" .")
        if letter in options and _nothing_but((sentences(rest) or [""])[0], options) >= {letter}:
            return {letter}
    return set()
