"""Lets any tokenizer worker report the counts of them all, and of the data-parallel controller.

Each writes through to a memory-mapped file of its own, in a folder that the launching process
makes. The file outlives its worker, so totals do not fall when one is restarted.
"""

import os
import tempfile
import threading
import uuid
from collections import defaultdict
from pathlib import Path

from sglang_mm_resident._srt import status

_FOLDER = "MM_RESIDENT_COUNTS_FOLDER"


class _MappedCounts(defaultdict[str, int]):
    def __init__(self, folder: Path) -> None:
        # On import it looks for a variable that SGLang sets while launching.
        from prometheus_client.mmap_dict import MmapedDict

        super().__init__(int)
        self.folder, self._lock = folder, threading.Lock()
        path = folder / uuid.uuid4().hex
        self._file = MmapedDict(str(path))
        path.rename(path.with_suffix(".db"))  # only now is it fit to be read

    def __setitem__(self, name: str, value: int) -> None:
        super().__setitem__(name, value)
        with self._lock:
            self._file.write_value(name, value, 0)


def make_folder() -> tempfile.TemporaryDirectory[str]:
    """For the workers that this process starts, for as long as it keeps the result."""
    folder = tempfile.TemporaryDirectory(prefix="mm_resident-")
    os.environ[_FOLDER] = folder.name
    return folder


def start(shared: bool) -> None:
    """Count from zero: a program may start one `Engine` after another."""
    folder = os.environ.get(_FOLDER) if shared else None
    status.counts = _MappedCounts(Path(folder)) if folder else defaultdict(int)


def of_every_worker() -> list[dict[str, int]]:
    if not isinstance(status.counts, _MappedCounts):
        return [dict(status.counts)]
    from prometheus_client.mmap_dict import MmapedDict

    return [
        {name: int(value) for name, value, *_ in MmapedDict.read_all_values_from_file(path)}
        for path in status.counts.folder.glob("*.db")
    ]
