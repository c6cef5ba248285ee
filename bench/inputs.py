"""Fetches and reads the files that the tools take: results, data sets and replayed requests."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import BenchError


def download(repo: str, patterns: list[str]) -> Path:
    """`load_dataset` would also fetch the splits that we never read, gigabytes of them."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # Its HTTP library's errors share no base with its own.
        raise BenchError(
            f"cannot download {repo} from the Hugging Face hub: {error}\n"
            "Give a local copy with --dataset-path."
        ) from error


def text(path: Path, data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BenchError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def document(path: Path, if_malformed: str) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path} {if_malformed}: {error}") from error


def entries(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """The objects of a list, or of one a line, each after its place in the file."""
    data = path.read_bytes()
    if not (whole := text(path, data).lstrip()).startswith("["):
        return [(f"line {number}", entry) for number, entry in objects(path, data)]
    try:
        found = json.loads(whole)
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path} begins as a JSON list, but is damaged: {error}") from None
    if not all(isinstance(entry, dict) for entry in found):
        raise BenchError(f"{path}: each entry of the list must be an object")
    return [(f"row {number}", entry) for number, entry in enumerate(found, start=1)]


def objects(path: Path, data: bytes) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each line's number and object."""
    for number, line in enumerate(io.StringIO(text(path, data), newline=None), start=1):
        where = f"{path}, line {number}"
        if not (line := line.lstrip("\ufeff").strip()):  # joined files keep each byte-order mark
            continue
        try:
            value = json.loads(line)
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
        yield number, value
