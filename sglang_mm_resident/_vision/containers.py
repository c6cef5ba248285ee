"""What a file says of its picture that Pillow and PyAV read past, or read and do not tell."""

import itertools
import struct
from collections.abc import Iterator
from typing import Any

from sglang_mm_resident._vision.decoding import Size

Crop = tuple[int, int, int, int]  # left, top, right and bottom, as Pillow has a box
_Parts = Iterator[tuple[Any, memoryview]]

# No real file has more parts side by side before the one that we seek.
_MOST_PARTS = 10_000
_EMPTY = memoryview(b"")
_SEGMENT, _TRACKS, _TRACK, _VIDEO = 0x18538067, 0x1654AE6B, 0xAE, 0xE0
_MARGINS = 0x54CC, 0x54BB, 0x54DD, 0x54AA  # left, top, right and bottom


def png_chunks(data: bytes, *names: bytes) -> dict[bytes, bytes]:
    """Some may follow the pixels, and Pillow would decode them all to find those."""
    found, start = {}, 8
    while start + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, start)
        if name == b"IEND" or not name.isalpha():
            break
        if name in names:
            found[name] = data[start + 8 : start + 8 + length]
        start += length + 12
    return found


def avif_properties(data: bytes) -> dict[bytes, memoryview]:
    """Of the main picture. One of colour is named by its kind, such as `nclx`."""
    meta = _find(_boxes(memoryview(data)), b"meta")[4:]
    main, lists = int.from_bytes(_find(_boxes(meta), b"pitm")[4:], "big"), _inside(meta, b"iprp")
    every, links = list(_boxes(_inside(lists, b"ipco"))), _inside(lists, b"ipma")
    if len(links) < 8:
        return {}
    id_bytes, width, at = 4 if links[0] else 2, 1 + (links[3] & 1), 8
    while at < len(links):
        item, count = int.from_bytes(links[at : at + id_bytes], "big"), links[at + id_bytes]
        start, at = at + id_bytes + 1, at + id_bytes + 1 + count * width
        if item == main:
            # The top bit of each number says whether the property is essential.
            numbers = (int.from_bytes(links[n : n + width], "big") for n in range(start, at, width))
            own = (every[n - 1] for number in numbers if (n := number % (1 << 8 * width - 1)))
            return {bytes(body[:4]) if name == b"colr" else name: body for name, body in own}
    return {}


def aperture(clap: memoryview | None, size: Size) -> Crop | None:
    """A `clap` box gives a width, a height and their centre's offset, as four fractions."""
    if clap is None or len(clap) < 32:
        return None
    numbers = struct.unpack_from(">8i", clap)
    if not all(numbers[1::2]):
        return None
    width, height, across, down = (a / b for a, b in zip(numbers[::2], numbers[1::2], strict=True))
    left, top = int((size[1] - width) / 2 + across), int((size[0] - height) / 2 + down)
    return _within(size, left, top, left + round(width), top + round(height))


def clip_crop(data: bytes, stream: Any, size: Size) -> Crop | None:
    """The part of each frame that an MP4, MOV, MKV or WebM shows."""
    formats, whole = stream.container.format.name.split(","), memoryview(data)
    if "mov" in formats:
        track = _find(_boxes(_inside(whole, b"moov")), b"trak", stream.index)
        entries = _boxes(_inside(track, b"mdia", b"minf", b"stbl", b"stsd")[8:])
        return aperture(_inside(next(entries, (0, _EMPTY))[1][78:], b"clap"), size)
    if "matroska" in formats:
        tracks = _elements(_find(_elements(_find(_elements(whole), _SEGMENT)), _TRACKS))
        videos = (part for name, track in tracks if name == _TRACK for part in _elements(track))
        rank = [video.index for video in stream.container.streams.video].index(stream.index)
        own = dict(_elements(_find(videos, _VIDEO, rank)))
        left, top, right, bottom = (int.from_bytes(own.get(name, b""), "big") for name in _MARGINS)
        return _within(size, left, top, size[1] - right, size[0] - bottom)
    return None


def _within(size: Size, left: int, top: int, right: int, bottom: int) -> Crop | None:
    """Players ignore a crop that does not fit."""
    fits = 0 <= left < right <= size[1] and 0 <= top < bottom <= size[0]
    return (left, top, right, bottom) if fits and (bottom - top, right - left) != size else None


def _find(parts: _Parts, wanted: Any, rank: int = 0) -> memoryview:
    bodies = (body for name, body in itertools.islice(parts, _MOST_PARTS) if name == wanted)
    return next(itertools.islice(bodies, rank, None), _EMPTY)


def _inside(data: memoryview, *path: bytes) -> memoryview:
    for name in path:
        data = _find(_boxes(data), name)
    return data


def _boxes(data: memoryview) -> _Parts:
    while len(data) >= 8:
        (length, name), header = struct.unpack_from(">I4s", data), 8
        if length == 1:
            length, header = int.from_bytes(data[8:16], "big"), 16
        length = length if length >= header else len(data)
        yield name, data[header:length]
        data = data[length:]


def _elements(data: memoryview) -> _Parts:
    """Matroska's. A name and a length each tell their own width by their leading zeros."""
    while len(data) >= 2 and (start := 9 - data[0].bit_length()) < min(len(data), 5):
        width = 9 - data[start].bit_length()
        length = int.from_bytes(data[start : start + width], "big") % (1 << 7 * width)
        body = data[start + width :]
        unknown = length == (1 << 7 * width) - 1  # in a live recording
        yield int.from_bytes(data[:start], "big"), body if unknown else body[:length]
        data = _EMPTY if unknown else body[length:]
