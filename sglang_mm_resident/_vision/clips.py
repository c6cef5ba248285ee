"""A video file as a player shows it: when each frame comes, then the frames that are asked for."""

import contextlib
import itertools
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter
from PIL import Image

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision import colours, containers
from sglang_mm_resident._vision.clips_file import Scan, Timeline, decoder, packets, video_stream
from sglang_mm_resident._vision.clips_view import View
from sglang_mm_resident._vision.decoding import Resize, Size, refusing, require_pixels

_THREADS = min(len(os.sched_getaffinity(0)), 8)
# Large frames get fewer decoders, each with more threads, so as to stay near this.
_DECODERS_BYTES = 1 << 30
# The most that H.264 and HEVC keep to refer to, and two on their way.
_FRAMES_HELD = 18
# Of a frame's copies in RGB.
_RGB_BYTES = 16
# A clip may grow to this many pixels, or to four times those of its first frame.
_GROWTH = 4096 * 2304
# Pixels that may be decoded to reach the frames that are wanted: an hour of 4K at 30 a second.
_MAX_DECODED = 10**12
# A clip must show a frame within this many packets of its first key frame.
_START = 1000

Numbered = tuple[int, av.Packet]


@dataclass(frozen=True)
class Clip:
    size: Size  # as shown
    times: np.ndarray  # the second at which each frame is shown: from 0, in order
    duration: float
    peak_bytes: int  # beside the frames that `decode` returns
    _data: bytes = field(repr=False)
    _timeline: Timeline = field(repr=False)
    _view: View
    _colours: colours.Convert | None
    _decoders: int

    def with_data(self, data: bytes) -> "Clip":
        """So that what was learnt of a file can be kept without the file."""
        return replace(self, _data=data)

    def decode(self, indices: Sequence[int], resize: Resize, stop: threading.Event) -> np.ndarray:
        """(indices, height, width, 3) uint8. Several threads call `resize`, a frame at a time."""
        with refusing():
            return _Decoding(self, indices, resize, stop).frames()


def open_clip(data: bytes) -> Clip:
    """Reads every packet's header, and decodes the first frame."""
    with refusing():
        return _read_header(data)


def _read_header(data: bytes) -> Clip:
    with video_stream(data) as stream, video_stream(data) as again:
        scan = Scan(stream)
        start = itertools.islice(enumerate(packets(again)), scan.keys[0], scan.keys[0] + _START)
        frames = _decoded(codec := decoder(again), start)
        if (first := next(frames, None)) is None:
            raise Refusal("media", "no frame at its start can be decoded.")
        crop = containers.clip_crop(data, stream, (first.height, first.width))
        view = View.of(first, float(stream.sample_aspect_ratio or 1), crop)
        require_pixels(view.uncropped)
        to_screen = colours.from_tags(codec.color_primaries, codec.color_trc)
        order = [first.pts, *(f.pts for f in itertools.islice(frames, 8 * scan.may_hide_order))]
        timeline = scan.timeline(first.pts, first.interlaced_frame, order != sorted(order))
    frame_bytes = sum(plane.buffer_size for plane in first.planes)
    each = _FRAMES_HELD * frame_bytes + _RGB_BYTES * view.uncropped[0] * view.uncropped[1]
    if len(timeline.keys) > 1:
        each += timeline.run_bytes
    decoders = max(min(_DECODERS_BYTES // each, _THREADS, len(timeline.keys)), 1)
    peak = decoders * each + 2 * _THREADS * frame_bytes
    public = view.size, timeline.times, timeline.duration, peak
    return Clip(*public, data, timeline, view, to_screen, decoders)


def _decoded(codec: Any, run: Iterable[Numbered]) -> Iterator[Any]:
    """Frames in the order of showing, each with its packet's number as its `pts`."""
    for number, packet in itertools.chain(run, [(0, None)]):
        if packet is not None:
            packet.pts, packet.dts = number, None
        # A player carries on after a damaged packet.
        with contextlib.suppress(av.FFmpegError):
            yield from codec.decode(packet)
    codec.flush_buffers()


@dataclass
class _Run:
    """Packets that one decoder takes in a row, and the frames that are wanted of them."""

    first: int
    last: int
    wanted: list[int]


_Job = tuple[_Run, Iterable[Numbered]]


class _Decoding:
    def __init__(
        self, clip: Clip, indices: Sequence[int], resize: Resize, stop: threading.Event
    ) -> None:
        self._clip, self._timeline, self._resize = clip, clip._timeline, resize
        self._stop, self._failed = stop, threading.Event()
        self._count = len(indices)
        self._missing: dict[int, list[int]] = {}  # for each frame, its places in the result
        for place, index in enumerate(indices):
            self._missing.setdefault(int(index), []).append(place)
        shown = self._timeline.shown
        self._frame_of = np.full(shown.max() + 2, -1)
        self._frame_of[shown] = np.arange(len(shown))
        self._result: Any = None
        self._reading, self._writing = threading.Lock(), threading.Lock()

    def frames(self) -> np.ndarray:
        # A frame fails to come if it is damaged, or if its key frame is, or is not a whole picture.
        # It is then sought from the key frame before, and last from the start.
        try:
            for back in (0, 1, len(self._timeline.keys)):
                if self._missing:
                    self._decode(self._runs(back), careful=back > 0)
            if self._missing:
                first = min(self._missing)
                second = self._timeline.times[first]
                raise Refusal("media", f"its frame at {second:.2f} s cannot be decoded.")
            return self._result
        finally:
            self._result = None

    def _runs(self, back: int) -> list[_Run]:
        timeline = self._timeline
        runs: list[_Run] = []
        for index in sorted(self._missing):
            key = int(np.searchsorted(timeline.key_frames, index, "right")) - 1
            first, last = timeline.keys[max(key - back, 0)], timeline.shown[index]
            if timeline.counted:
                last = len(self._frame_of) - 1
            elif back:  # so that each frame that is shown before it comes too
                last = timeline.shown[: index + 1].max()
            elif timeline.interlaced:  # its second field may have a packet of its own
                last += 1
            if not runs or first > runs[-1].last:
                runs.append(_Run(first, last, []))
            runs[-1].last = max(runs[-1].last, last)
            runs[-1].wanted.append(index)
        return runs

    def _decode(self, runs: list[_Run], careful: bool) -> None:
        """One reading of the file feeds all the decoders."""
        height, width = self._clip._view.stored
        count = sum(int(run.last - run.first) + 1 for run in runs)
        if count * height * width > _MAX_DECODED:
            work = f"{count:,} frames of {width} x {height}"
            raise Refusal(
                "limit", f"it needs {work} decoded; the limit is {_MAX_DECODED:,} pixels."
            )
        decoders = min(self._clip._decoders, len(runs))
        # A decoder with several threads drops good frames along with a damaged one.
        threads = 1 if careful else _THREADS // decoders
        with video_stream(self._clip._data) as stream, ThreadPoolExecutor(decoders) as pool:
            queue = self._read(stream, runs, ahead=decoders > 1)
            for done in [pool.submit(self._work, queue, threads, careful) for _ in range(decoders)]:
                done.result()

    def _read(self, stream: Any, runs: list[_Run], ahead: bool) -> Iterator[_Job]:
        """Unless a run is read `ahead`, the next must wait until it has been decoded."""
        numbered = self._until_stopped(enumerate(packets(stream)))

        def of(run: _Run) -> Iterator[Numbered]:
            for number, packet in numbered:
                if number >= run.first:
                    yield number, packet
                if number == run.last:
                    return

        return ((run, list(of(run)) if ahead else of(run)) for run in runs)

    def _work(self, queue: Iterator[_Job], threads: int, careful: bool) -> None:
        try:
            with video_stream(self._clip._data) as stream:
                codec, converter = decoder(stream), VideoReformatter()
                codec.thread_type, codec.thread_count = "AUTO", threads
                while True:
                    with self._reading:
                        job = next(queue, None)
                    if job is None:
                        return
                    for index, frame in self._wanted(codec, *job, careful):
                        self._keep(index, self._clip._view.show(frame, converter))
        except BaseException:
            self._failed.set()
            raise

    def _wanted(
        self, codec: Any, run: _Run, numbered: Iterable[Numbered], careful: bool
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """If `careful`, a lost frame is the one before it, which a player leaves on the screen."""
        counted = self._timeline.counted
        wanted, before = deque(run.wanted), None
        fed = self._fed(codec, numbered, skip=not careful and not counted)
        for count, frame in enumerate(_decoded(codec, fed)):
            whole = frame.pts == run.first and frame.pict_type == PictureType.I
            if count == 0 and not whole and run.first != self._timeline.keys[0]:
                codec.flush_buffers()
                return
            known = frame.pts is not None and frame.pts < len(self._frame_of)
            index = count if counted else self._frame_of[frame.pts] if known else -1
            while wanted and wanted[0] <= index:
                if (due := wanted.popleft()) == index:
                    yield due, frame
                elif careful and before is not None:
                    yield due, before
            if counted and not wanted:
                return
            if index >= 0:
                before = frame
        if careful and before is not None:
            yield from ((due, before) for due in wanted)

    def _fed(self, codec: Any, numbered: Iterable[Numbered], skip: bool) -> Iterator[Numbered]:
        height, width = self._clip._view.stored
        most = max(4 * height * width, _GROWTH)
        # Only H.264 says for certain that no other frame refers to this one.
        skip = skip and codec.name == "h264"
        for number, packet in self._until_stopped(numbered):
            if skip and (index := self._frame_of[number]) >= 0:
                codec.skip_frame = "DEFAULT" if index in self._missing else "NONREF"
            yield number, packet
            if codec.width * codec.height > most:
                sizes = f"from {width} x {height} to {codec.width} x {codec.height}"
                raise Refusal("limit", f"its frames grow {sizes}; the limit is {most:,} pixels.")

    def _until_stopped(self, numbered: Iterable[Numbered]) -> Iterator[Numbered]:
        for item in numbered:
            if self._stop.is_set():
                raise Refusal("media", "its decoding was stopped.")
            if self._failed.is_set():
                return
            yield item

    def _keep(self, index: int, pixels: np.ndarray) -> None:
        (resized,) = self._resize(pixels[None])
        if to_screen := self._clip._colours:  # only now, when there are far fewer pixels
            resized = np.asarray(to_screen(Image.fromarray(resized)))
        with self._writing:
            if self._result is None:
                self._result = np.empty((self._count, *resized.shape), np.uint8)
        self._result[self._missing.pop(index)] = resized
