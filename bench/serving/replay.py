"""Reads a JSONL file of request bodies for OpenAI's chat route."""

import json
from pathlib import Path
from typing import Any

from ..errors import BenchError

_FORM = '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}'
ROUTE = "/v1/chat/completions"
LENGTH_FIELDS = ("max_completion_tokens", "max_tokens")


def read(path: Path) -> dict[int, dict[str, Any]]:
    """By line number. A line of an OpenAI batch file holds its request under "body"."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise BenchError(f"{path} is not text in UTF-8 or UTF-16: {error}") from error
    bodies = {}
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):  # joined files keep each one's byte-order mark
            try:
                bodies[number] = _body(json.loads(line))
            except json.JSONDecodeError as error:
                cause = f"{error.msg} at column {error.colno}. Write one JSON object a line"
                raise BenchError(f"{path}, line {number}: {cause}") from error
            except (ValueError, RecursionError) as error:
                raise BenchError(f"{path}, line {number}: {error}") from error
    if not bodies:
        raise BenchError(f"{path} holds no request. Each line should be like {_FORM}")
    return bodies


def _body(entry: Any) -> dict[str, Any]:
    body = entry.get("body", entry) if isinstance(entry, dict) else None
    messages = body.get("messages") if isinstance(body, dict) else None
    if not isinstance(body, dict) or not isinstance(messages, list) or not messages:
        raise ValueError(f'it has no list of "messages". Each line should be like {_FORM}')
    if not all(isinstance(message, dict) and "role" in message for message in messages):
        raise ValueError('a message has no "role"')
    body = {name: value for name, value in body.items() if value is not None}
    for name in LENGTH_FIELDS:
        length = body.get(name, 1)
        if isinstance(length, float) and length.is_integer():  # as pandas writes a column with gaps
            length = body[name] = int(length)
        if type(length) is not int or length < 1:
            raise ValueError(f'"{name}" must be a whole number above 0, not {length!r}')
    return body
