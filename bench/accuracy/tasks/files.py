"""Reads the rows of one data file, by its suffix, or of one folder that `save_to_disk` wrote."""

import base64
import csv
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ... import inputs
from ...errors import BenchError

Row = dict[str, Any]
SPREADSHEETS = (".csv", ".tsv")
SAVED = "state.json"  # in each folder that `save_to_disk` wrote


def read(path: Path) -> list[tuple[str, Row]]:
    """Each row that holds anything, after its place, with its columns' names in lower case."""
    try:
        rows = [
            (f"{path}, {place}", {name.strip().lower(): cell for name, cell in row.items()})
            for place, row in _rows(path)
            if any(cell not in (None, "") for cell in row.values())
        ]
    except (OSError, ValueError, LookupError, RecursionError, csv.Error) as error:
        hint = " A clone needs `git lfs pull`." if path.suffix == ".parquet" else ""
        raise BenchError(f"cannot read {path}: {error}{hint}") from error
    if not rows:
        raise BenchError(f"{path} has no rows")
    return rows


def _rows(path: Path) -> list[tuple[str, Row]]:
    """Text is not left to `datasets`, which reads 007 as 7, NA as nothing, and dates as times."""
    suffix = ".arrow" if path.is_dir() else path.suffix.lower()
    if suffix in SPREADSHEETS:
        return list(_spreadsheet(inputs.text(path, path.read_bytes())))
    if suffix in (".json", ".jsonl", ".ndjson"):
        return inputs.entries(path)
    if suffix == ".parquet":
        from pyarrow import parquet  # Scoring and comparing should not pay for it.

        table = parquet.ParquetFile(path).read()
    elif suffix == ".arrow":
        from datasets import Dataset  # Takes seconds, which other files should not pay.

        table = (Dataset.load_from_disk if path.is_dir() else Dataset.from_file)(str(path)).data
    else:
        raise BenchError(f"{path} is not a .csv, .tsv, .json, .jsonl, .parquet or .arrow file")
    # As stored: decoding the images would change the bytes that we send.
    return [(f"row {number}", row) for number, row in enumerate(table.to_pylist(), start=1)]


def _spreadsheet(text: str) -> Iterator[tuple[str, Row]]:
    """Every cell stays text: 007 is not 7, and NA may be an answer."""
    csv.field_size_limit(sys.maxsize)  # a cell may hold an image
    separator = max(",;\t|", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    names = [name.strip().lower() for name in next(filter(any, reader), [])]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"two columns are named {twice[0]}")
    for cells in reader:
        if any(cells[len(names) :]):
            raise ValueError(f"line {reader.line_num} has more cells than the header, {names}")
        yield f"line {reader.line_num}", dict(zip(names, map(str.strip, cells), strict=False))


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
