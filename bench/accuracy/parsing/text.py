"""Strips a response's markup, and finds its sentences and its statements of the answer."""

import re
from collections.abc import Iterator

_PLAIN_CHARACTERS = {
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},  # Full-width ASCII.
    **dict.fromkeys(map(ord, "\u2212\u2013"), ord("-")),
    **dict.fromkeys(map(ord, "\u2018\u2019"), ord("'")),
    **dict.fromkeys(map(ord, "\u201c\u201d"), ord('"')),
    ord("\u3002"): ord("."),
}
_BOX_TAGS = re.compile(r"<answer>([^<]*)</answer>|<\|begin_of_box\|>([^<]*)<\|end_of_box\|>")
_FONT = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|it|rm|sf)|mbox)\s*\{([^{}]*)\}")
_DECORATION = re.compile(
    r"<\|\w+\|>|\*\*+|__+|[`$]|\\[$()\[\]!]|\\(?:left|right)\b|\\(?=%)|(?<=\d)\\,(?=\d{3})"
)
_ITALIC = re.compile(r"(?<![\w*])([*_])(?=\S)([^*_\n]+)(?<=\S)\1(?![\w*])")
_SPACE = re.compile(r"(?:[^\S\n]|\\[,;: ])+")

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_ANNOUNCEMENT = re.compile(
    r"""(?:
        (?:(?<!wrong\ )(?<!incorrect\ )\banswer(?:\ (?:to|for)\ [\w\ ]{1,30}?)?
          | \b(?:correct|right|best|closest)\ (?:option|choice))
        (?:"?\ ?[:=\u2192] | \ -\  | (?:\ (?:is|would\ be|should\ be|must\ be|will\ be)\b)\ ?:?)
      | \bI(?:\ would|\ will|'d|'ll)?\ (?:choose|select|pick|go\ with)\b
      | ^\#*\ ?(?:final\ )?answer\ ?$
      | ^\#\#\#\#(?=\ ?-?[\d,.]+\ ?$)
      | \u7b54\u6848\ ?[\u662f\u4e3a:]:?
    )""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
# A full stop after one of these ends no sentence: a label, initials, a title, part of a name.
_SHORTENED = ("^[A-Z]", r"\.[A-Z]", r"\b(?:St|Mt|Mr|Ms|Dr|vs)", r"\b(?:Mrs|Dem|Rep|Fig)")
_SENTENCE_END = re.compile(
    "".join(rf"(?<!{word}\.)" for word in _SHORTENED) + r"(?<=[.!?]) (?![a-z\d])|\n", re.MULTILINE
)
_CONCLUSION = re.compile(
    r"(?:therefore|thus|hence|so|overall|in conclusion|in summary|consequently)\b", re.IGNORECASE
)
REFUSAL = re.compile(r"(?:none|neither|unknown|unclear|cannot|n/a)\b", re.IGNORECASE)
NEGATION = re.compile(
    r"\b(?:not|cannot|never|neither|nor|incorrect|wrong|unlikely|less likely|fails?|"
    r"ruled? out|eliminated?|rather than|instead of|unlike)\b|n't\b",
    re.IGNORECASE,
)


def plain(text: str) -> str:
    """Without Markdown emphasis, LaTeX fonts and delimiters, or runs of spaces."""
    text = text.translate(_PLAIN_CHARACTERS).replace("{,}", ",")
    text = _BOX_TAGS.sub(lambda tag: rf"\boxed{{{tag[1] or tag[2] or ''}}}", text)
    text = _DECORATION.sub("", _FONT.sub(r"\1", _FONT.sub(r"\1", text)))
    lines = _SPACE.sub(" ", _ITALIC.sub(r"\2", text)).split("\n")
    return "\n".join(filter(None, map(str.strip, lines)))


def visible(response: str) -> str:
    """The plain text after any thinking. A thought that never ends leaves nothing."""
    return plain(re.split("<think(?:ing)?>", re.split("</think(?:ing)?>", response)[-1])[0])


def sentences(text: str) -> list[str]:
    return [part for part in _SENTENCE_END.split(text) if part]


def is_conclusion(sentence: str) -> bool:
    return bool(_CONCLUSION.match(sentence))


def statements(text: str) -> list[tuple[int, str]]:
    """Each box's content and what follows each "the answer is", with its offset, in order."""
    found = list(_boxes(text))
    # The bounds keep a model that repeats "Answer:" without end from taking quadratic time.
    for announcement in list(_ANNOUNCEMENT.finditer(text))[-20:]:
        rest = text[announcement.end() :][:1000].lstrip(" \n").partition("\n")[0]
        if rest and not _BOX.search(claim := sentences(rest)[0]):
            found.append((announcement.end(), claim))
    return sorted(found)


def _boxes(text: str) -> Iterator[tuple[int, str]]:
    end = 0
    while box := _BOX.search(text, end):
        depth = 1
        for end in range(box.end(), len(text)):
            depth += {"{": 1, "}": -1}.get(text[end], 0)
            if not depth:
                break
        if depth:
            return
        if content := text[box.end() : end].strip():
            yield box.end(), content
