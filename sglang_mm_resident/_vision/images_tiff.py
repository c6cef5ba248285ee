"""Finds a TIFF's one picture among its previews, masks and levels of detail."""

import contextlib
import io
import struct
from collections import deque
from typing import Any, NamedTuple

from PIL import ExifTags, TiffImagePlugin

from sglang_mm_resident._errors import Refusal

_Tag = ExifTags.Base
_MOST_ENTRIES = 1000
_PREVIEW, _MASK = 0b001, 0b100
_SENSOR_DATA = (32803, 34892)


class _Entry(NamedTuple):
    area: int
    offset: int
    is_preview: bool
    is_raw: bool
    orientation: Any


def main_picture(data: bytes) -> tuple[bytes, Any]:
    """The file with that picture first, and any orientation that only its preview states."""
    big = b"+" in data[2:4]
    header = data[: 16 if big else 8]
    groups = _groups(data, header)
    if not groups:
        return data, None
    largest = [max(group, key=lambda entry: entry.area) for group in groups]
    pages = []
    for group, main in zip(groups, largest, strict=True):
        whole = [e for e in group if not e.is_preview and e.area == main.area]
        pages += [(entry, group[0]) for entry in whole]
    if len(pages) > 1:
        more = " or more" if sum(map(len, groups)) >= _MOST_ENTRIES else ""
        count = f"{len(pages):,}{more}"
        raise Refusal("media", f"it is a TIFF of {count} pages. Send each page as an image.")
    main, parent = pages[0] if pages else (max(largest, key=lambda e: e.area), groups[0][0])
    if main.is_raw:
        raise Refusal("media", "it is a camera's raw file. Convert it to PNG or JPEG.")
    start = struct.pack(("<" if data[:2] == b"II" else ">") + ("Q" if big else "I"), main.offset)
    if not header.endswith(start):
        data = b"".join((header[: -len(start)], start, memoryview(data)[len(header) :]))
    return data, None if main.orientation else parent.orientation


def _groups(data: bytes, header: bytes) -> list[list[_Entry]]:
    """Each entry of the file's chain, followed by those that hang from it."""
    groups: list[list[_Entry]] = []
    file, seen = io.BytesIO(data), {0}
    waiting: deque[tuple[int, list[_Entry] | None]] = deque()
    # A viewer shows what it can read of a broken chain.
    with contextlib.suppress(Exception):
        waiting.append((TiffImagePlugin.ImageFileDirectory_v2(header).next, None))
        while waiting and len(seen) <= _MOST_ENTRIES:
            offset, parent = waiting.popleft()
            if offset in seen:
                continue
            seen.add(offset)
            tags: Any = TiffImagePlugin.ImageFileDirectory_v2(header)
            file.seek(offset)
            tags.load(file)
            area = tags[_Tag.ImageWidth] * tags[_Tag.ImageLength]
            kind = tags.get(_Tag.NewSubfileType, 0)
            is_preview = bool(kind & _PREVIEW) or tags.get(_Tag.SubfileType) == 2
            is_raw = tags.get(_Tag.PhotometricInterpretation) in _SENSOR_DATA
            group = [] if parent is None else parent
            if not kind & _MASK:
                group.append(_Entry(area, offset, is_preview, is_raw, tags.get(_Tag.Orientation)))
                groups += [group] if parent is None else []
            waiting += [(child, group) for child in tags.get(_Tag.SubIFDs, ())[:_MOST_ENTRIES]]
            waiting.append((tags.next, parent))
    return groups
