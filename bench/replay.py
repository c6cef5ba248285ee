"""Reads a JSONL file of request bodies for OpenAI's chat route."""

from pathlib import Path
from typing import Any

from . import lines
from .errors import BenchError

ROUTE = "/v1/chat/completions"
LENGTH_FIELDS = ("max_completion_tokens", "max_tokens")
EXPECTED = "expected"  # our own field, which no server gets
_FORM = '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}'


def read(path: Path) -> dict[int, dict[str, Any]]:
    """By line number. A line of an OpenAI batch file holds its request under "body"."""
    bodies = {}
    for number, entry in lines.objects(path, path.read_bytes()):
        try:
            bodies[number] = _body(entry)
        except ValueError as error:
            raise BenchError(f"{path}, line {number}: {error}") from error
    if not bodies:
        raise BenchError(f"{path} holds no request. Each line should be like {_FORM}")
    return bodies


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
