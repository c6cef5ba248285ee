"""Reads the rows of one data file, or of one folder that `save_to_disk` wrote."""

import base64
import json
import os
from pathlib import Path
from typing import Any

from ...errors import BenchError
from .. import lines

Rows = list[tuple[str, dict[str, Any]]]  # Each after its place, for error messages.

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").is_file()


def read(path: Path) -> Rows:
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(100)
        if start.startswith(b"version https://git-lfs"):
            raise BenchError(f"cannot read {path}: it is a Git LFS pointer; run `git lfs pull`")
        # The hub's cache keeps a file's content under a name with no suffix.
        kind = "parquet" if start.startswith(b"PAR1") else path.suffix.lower().removeprefix(".")
    else:
        kind = "a saved data set"
    if f".{kind}" in JSON_SUFFIXES:
        rows = _json(path)
    elif kind in ("parquet", "arrow", "a saved data set"):
        rows = _numbered(path, _table(path, kind))
    else:
        raise BenchError(f"{path} is not a .parquet, .arrow or .jsonl file")
    if not rows:
        raise BenchError(f"{path} has no rows")
    return rows


def _json(path: Path) -> Rows:
    """One array of objects, or else one object a line."""
    data = path.read_bytes()
    try:
        array = json.loads(data)
    except (ValueError, RecursionError):
        array = None
    if isinstance(array, list) and all(isinstance(row, dict) for row in array):
        return _numbered(path, array)
    return list(lines.objects(path, data))


def _numbered(path: Path, rows: list[dict[str, Any]]) -> Rows:
    return [(f"{path}, row {number}", row) for number, row in enumerate(rows, start=1)]


def _table(path: Path, kind: str) -> list[dict[str, Any]]:
    """As stored: decoding the images would change the bytes that we send."""
    import pyarrow
    import pyarrow.parquet

    try:
        if kind == "parquet":
            return pyarrow.parquet.ParquetFile(path).read().to_pylist()
        from datasets import Dataset  # Takes seconds, which Parquet files should not pay.

        load = Dataset.from_file if kind == "arrow" else Dataset.load_from_disk
        return load(str(path)).data.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, LookupError) as error:
        raise BenchError(f"cannot read {path} as {kind}: {error}") from error


def image_bytes(cell: object, folder: Path) -> bytes | None:
    """A cell holds the bytes, their base64, or a path from the data file's folder."""
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if not isinstance(cell, str):
        return cell if isinstance(cell, bytes) else None
    if os.path.isfile(folder / cell):  # Path.is_file raises on a name as long as base64.
        return (folder / cell).read_bytes()
    try:
        return base64.b64decode(cell.rpartition(";base64,")[2], validate=True)
    except ValueError:
        return None
