"""Reads and appends to results files. Nothing here rewrites a complete line."""

import fcntl
import json
import os
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from .. import inputs
from ..errors import BenchError, note
from .records import VERSION, Header, Record, TaskName, explain
from .tasks import mmmu


@dataclass
class Run:
    path: Path
    header: Header | None = None  # MMMU's own recorded responses have none.
    records: dict[str, Record] = field(default_factory=dict)
    exercised: Counter[str] = field(default_factory=Counter)  # how our server's counters grew

    @property
    def task(self) -> TaskName:
        return self.header.task if self.header else "mmmu"


def read(path: Path) -> Run:
    run = _parse(path, path.read_bytes())
    if not run.records:
        raise BenchError(f"{path} holds no responses")
    return run


def is_unfinished(path: Path, header: Header, ids: list[str]) -> bool:
    run = _parse(path, _without_torn_line(path.read_bytes()))
    answered = {id_ for id_, record in run.records.items() if record.response is not None}
    same = run.header is not None and not run.header.differences(header)
    return same and not answered.issuperset(ids)


class Writer:
    """Opens a new or interrupted run. `append` may be called from any thread."""

    def __init__(self, path: Path, header: Header) -> None:
        self.path, self.header = path, header
        self._lock = threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")
        try:
            self.records = self._resume()
        except BaseException:
            self._file.close()
            raise

    def append(self, record: Record) -> None:
        with self._lock:
            self._write(record.model_dump(exclude_defaults=True))
            self.records[record.id] = record

    def append_exercised(self, growth: dict[str, int]) -> None:
        with self._lock:
            self._write({"exercised": growth})

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _resume(self) -> dict[str, Record]:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BenchError(f"another run is writing to {self.path}") from None
        self._file.seek(0)
        data = self._file.read()
        if not data.strip():
            self._write(self.header.model_dump())
            return {}
        if not json.detect_encoding(data).startswith("utf-8"):
            raise BenchError(f"{self.path} is not UTF-8 text; save it as UTF-8 to resume it")

        intact = _without_torn_line(data)
        run = _parse(self.path, intact)
        if run.header is None:
            raise BenchError(f"{self.path} has no results header; choose another --output")
        if changes := run.header.differences(self.header):
            raise BenchError(
                f"{self.path} is from another run ({'; '.join(changes)}); choose another --output"
            )
        if run.header.server is None:
            note(f"warning: {self.path} does not record its server; make sure that this is it.")
        if intact != data:
            note(f"The last line of {self.path} was cut short; its question will be asked again.")
            self._file.truncate(len(intact))
        elif not data.endswith(b"\n"):
            self._file.write(b"\n")
        return run.records

    def _write(self, line: dict[str, Any]) -> None:
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())


def _without_torn_line(data: bytes) -> bytes:
    """Drops what a kill or a full disk leaves: a last line with no end that is not JSON."""
    start = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    try:
        json.JSONDecoder().raw_decode(data[start:].decode(errors="replace").strip())
    except ValueError:
        return data[:start] if start else data
    except RecursionError:
        pass  # Not a line of ours; parsing names it.
    return data


def _parse(path: Path, data: bytes) -> Run:
    run = Run(path)
    for number, line in inputs.objects(path, data):
        try:
            _add_line(run, line)
        except ValueError as error:
            raise BenchError(f"{path}, line {number}: {explain(error)}") from None
    return run


def _add_line(run: Run, line: dict[str, Any]) -> None:
    if "version" in line and "id" not in line:
        if not any(line["version"] in (known, str(known)) for known in range(1, VERSION + 1)):
            raise ValueError(
                f"results version {line['version']!r}; this release reads 1 to {VERSION}"
            )
        if run.header or run.records:
            raise ValueError("a header belongs on the first line; are two runs joined here?")
        run.header = Header.model_validate(line)
        return
    if line.keys() == {"exercised"}:
        run.exercised.update(TypeAdapter(dict[str, int]).validate_python(line["exercised"]))
        return

    record = Record.model_validate(line)
    if (record.response is None) == (record.error is None):
        raise ValueError("a record needs either 'response' or 'error'")
    if not record.keys and run.task != "replay":
        raise ValueError("'answer': Field required")
    if run.task == "mmmu":
        record.subject = mmmu.subject_of(record.id)
    earlier = run.records.get(record.id)
    if earlier and earlier.response is not None:
        raise ValueError(f"{record.id} already has a response; delete one of the two lines")
    run.records[record.id] = record
