"""Reads a file of request bodies for OpenAI's chat route."""

from pathlib import Path
from typing import Any, NamedTuple

from sglang_mm_resident._vision.options import NAMES

from . import inputs
from .errors import BenchError, note

ROUTE = "/v1/chat/completions"
LENGTH_FIELDS = ("max_completion_tokens", "max_tokens")
EXPECTED = "expected"  # our own field, which no server gets
_FORM = '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}'
OPTIONS_DIFFER = (
    "we obey such media options, and stock SGLang ignores most of them, so the two read different "
    "tokens. Take them out, or give both servers the same ones in --mm-process-config."
)


class Entry(NamedTuple):
    place: str  # in its file
    name: str | None  # a batch file's custom_id
    body: dict[str, Any]

    @property
    def label(self) -> str:
        return self.name or self.place


def read(path: Path) -> list[Entry]:
    """An entry of an OpenAI batch file holds its request under "body"."""
    entries = []
    for place, entry in inputs.entries(path):
        name = None if entry.get("custom_id") is None else str(entry["custom_id"])
        try:
            entries.append(Entry(place, name, _body(entry)))
        except ValueError as error:
            raise BenchError(f"{path}, {place}{f' ({name})' if name else ''}: {error}") from error
    if not entries:
        raise BenchError(f"{path} holds no request. Each line should be like {_FORM}")
    if first := next((entry for entry in entries if media_options(entry.body)), None):
        names = ", ".join(media_options(first.body))
        note(f"warning: {first.label} sets {names}; {OPTIONS_DIFFER}")
    return entries


def media_options(body: dict[str, Any]) -> list[str]:
    """The names of those that the request sets, for itself or for one of its files."""
    holders = [body.get("mm_processor_kwargs")]
    found: set[str] = set()
    for message in body["messages"]:
        parts = message["content"] if isinstance(message.get("content"), list) else []
        for part in (part for part in parts if isinstance(part, dict)):
            holders += [part.get("image_url"), part.get("video_url")]
    while holders:
        if isinstance(holder := holders.pop(), dict):
            found |= NAMES & holder.keys()
            holders += holder.values()
    return sorted(found)


def _body(entry: dict[str, Any]) -> dict[str, Any]:
    body = entry.get("body", entry)
    if not isinstance(body, dict) or not isinstance(messages := body.get("messages"), list):
        raise ValueError(f'it has no list of "messages". Each line should be like {_FORM}')
    if not messages or not all(isinstance(each, dict) and "role" in each for each in messages):
        raise ValueError('it needs at least one message, and a "role" in each')
    for name in {*entry, *body}:
        if name != (ours := name.strip().lower()) and ours in (EXPECTED, *LENGTH_FIELDS):
            raise ValueError(f'"{name}" must be spelt "{ours}"')
    body = {EXPECTED: entry.get(EXPECTED)} | body
    body = {name: value for name, value in body.items() if value is not None}
    for name in LENGTH_FIELDS:
        length = body.get(name, 1)
        if isinstance(length, float) and length.is_integer():  # as pandas writes a column with gaps
            length = body[name] = int(length)
        if type(length) is not int or length < 1:
            raise ValueError(f'"{name}" must be a whole number above 0, not {length!r}')
    return body
