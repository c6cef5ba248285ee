"""Reads JSON Lines, for results files and data sets alike."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import BenchError


def objects(path: Path, data: bytes) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each line's object, after a description of its place for error messages."""
    encoding = json.detect_encoding(data)
    if not encoding.startswith("utf-8"):  # As PowerShell's redirection writes.
        data = data.decode(encoding, errors="replace").encode()
    for number, line in enumerate(data.splitlines(), start=1):
        where = f"{path}, line {number}"
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            value = json.loads(text)
        except UnicodeDecodeError:
            raise BenchError(f"{where}: not UTF-8 text") from None
        except json.JSONDecodeError as error:
            raise BenchError(
                f"{where}: damaged JSON at column {error.colno} ({error.msg}). Each line must "
                "hold one JSON object. Repair or delete this one; the others are kept."
            ) from None
        except RecursionError:
            raise BenchError(f"{where}: the JSON is nested too deeply") from None
        except ValueError as error:  # An integer of thousands of digits.
            raise BenchError(f"{where}: {error}") from None
        if not isinstance(value, dict):
            raise BenchError(f"{where}: each line must hold one JSON object")
        yield where, value
