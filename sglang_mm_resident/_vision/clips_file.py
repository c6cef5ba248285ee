"""A video file's packets, and the time at which each one's frame is shown.

A frame is known by its packet's number in the file. Nothing seeks: in MPEG-TS and other formats
without an index, a seek lands on another frame than was asked for.
"""

import contextlib
import io
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from av.stream import Disposition

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision import mistakes
from sglang_mm_resident._vision.decoding import MAX_PIXELS, require_pixels

# Over nine hours at 30 frames a second.
MAX_PACKETS = 1_000_000

# Formats that hold no times of showing, only the order of decoding.
_UNTIMED = ("avi", "asf", "h264", "hevc", "m4v", "mpegvideo")
# Opened only to say that they hold no video.
_SOUND = ("mp3", "wav", "flac", "aac")
# No playlists or lists of files, and no protocol by which a file could name another.
_FORMATS = (
    *("mov", "matroska", "mpegts", "mpeg", "flv", "ogg", "mxf", "dv", "rm", "nut"),
    *("gif", "apng", "ivf", "obu", "mjpeg", "yuv4mpegpipe", *_UNTIMED, *_SOUND),
)
_ONLY_THIS_FILE = {"format_whitelist": ",".join(_FORMATS), "protocol_whitelist": "none"}
_PYAV = int(av.__version__.partition(".")[0])
# A title need not be UTF-8. PyAV 19 always allows that, and has no such option.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if _PYAV < 19 else {}
_STILL_BRANDS = (b"heic", b"heix", b"mif1", b"avif")
# Matroska and FLV round times to milliseconds.
_ROUNDING = 0.00101
# The rates at which an uneven recording may have been made, before it dropped frames.
_GRIDS = (*range(1, 121), *(1000 * rate / 1001 for rate in (24, 30, 48, 60, 120)))
# FFmpeg's own decoders for these drop the transparency that WebM stores beside each frame.
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


@contextlib.contextmanager
def video_stream(data: bytes) -> Iterator[Any]:
    if data[4:8] == b"ftyp" and data[8:12] in _STILL_BRANDS:
        raise Refusal("media", "it is a HEIF or AVIF picture. Send it as an image.")
    if data[4:12] == b"ftypavis" and b"auxiliary:alpha" in data:
        raise Refusal("media", "it is a transparent AVIF animation. Convert it to WebM or APNG.")
    try:
        # With `options`, PyAV 16.1 crashes on a format that finds its streams late, such as FLV.
        container = av.open(io.BytesIO(data), "r", container_options=_ONLY_THIS_FILE, **_ANY_TAGS)
    except (av.FFmpegError, OSError):
        if data[4:8] == b"ftyp":
            message = "its MP4 index is missing or damaged, as when a file is cut short."
        else:
            message = (
                "it is not a video in a known format. Send one file of MP4, MOV, WebM, MKV, AVI, "
                "MPEG-TS, MPEG-PS, FLV, WMV, Ogg, MXF, GIF or APNG."
            )
        raise Refusal("media", mistakes.explain(data, "video") or message) from None
    with container:
        videos = [
            s for s in container.streams.video if Disposition.attached_pic not in s.disposition
        ]
        if not videos:
            sound = ", only sound" if container.streams.audio else ""
            raise Refusal("media", f"it holds no video{sound}.")
        stream = max(videos, key=lambda s: (s.frames != 1, Disposition.default in s.disposition))
        if stream.codec_context is None:
            raise Refusal("media", "its video is in a codec that FFmpeg cannot decode.")
        require_pixels((stream.codec_context.height, stream.codec_context.width))
        for other in container.streams:
            if other.index != stream.index and hasattr(other, "discard"):  # not in PyAV 16.1
                other.discard = av.stream.Discard.all
        yield stream


def decoder(stream: Any) -> Any:
    codec = stream.codec_context
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and codec.name in _WITH_ALPHA:
        plain, codec = codec, av.CodecContext.create(_WITH_ALPHA[codec.name], "r")
        for name in ("color_primaries", "color_trc", "color_range", "colorspace"):
            setattr(codec, name, getattr(plain, name))
    codec.options, codec.thread_count = {"max_pixels": str(MAX_PIXELS)}, 1
    return codec


def packets(stream: Any) -> Iterator[Any]:
    """As far as the file can be read, which is where a player stops."""
    # PyAV leaks a packet if its generator is dropped unclosed.
    reading = contextlib.closing(stream.container.demux(stream))
    with contextlib.suppress(av.FFmpegError, OSError), reading as read:
        yield from (packet for packet in read if packet.size)


@dataclass(frozen=True)
class Timeline:
    shown: np.ndarray  # the packet of each frame, in the order of showing
    times: np.ndarray
    duration: float
    keys: np.ndarray  # the packets at which decoding can start, in order
    key_frames: np.ndarray  # for each, the first frame that can be decoded from there
    # Whether only decoding tells the order. The nth frame to come out then counts as packet n's.
    counted: bool
    interlaced: bool
    run_bytes: int  # of the most packets that lie between two starts


class Scan:
    """One pass over the packets, with no decoding."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        rows = array("d")
        # These draw each frame over the last, whatever their packets' flags say.
        self._restartable = stream.codec_context.name not in ("gif", "apng")
        cut_short = False
        for number, packet in enumerate(packets(stream)):
            if number == MAX_PACKETS:
                raise Refusal("limit", f"it has more than {MAX_PACKETS:,} frames.")
            pts, dts, key = packet.pts, packet.dts, packet.is_keyframe
            pts, dts = np.nan if pts is None else pts, np.nan if dts is None else dts
            rows.extend((pts, dts, key, packet.is_discard, packet.size, packet.duration or 0))
            # Later packets need these, and they come only once.
            if key and number and any(map(packet.has_sidedata, ("new_extradata", "palette"))):
                self._restartable = False
            cut_short = packet.is_corrupt
        table = np.frombuffer(rows).reshape(-1, 6)
        if not len(table):
            raise Refusal("media", "it holds no frames.")
        self._pts, self._dts, keys, hidden, self._sizes, self._lengths = table.T
        self._hidden = hidden > 0  # by an edit list
        self._hidden[-1] |= cut_short and len(table) > 1
        self.keys = np.flatnonzero(keys) if keys.any() else np.zeros(1, int)

    @property
    def may_hide_order(self) -> bool:
        """The codec may reorder frames, yet the times never step back."""
        return self._stream.codec_context.has_b_frames and not (np.diff(self._pts) < 0).any()

    def timeline(self, first: int, interlaced: bool, disordered: bool) -> Timeline:
        """From what decoding the start showed: `first` is the packet of the first frame."""
        stream, stamps, hidden = self._stream, self._pts, self._hidden.copy()
        untimed = stream.container.format.name in _UNTIMED
        if interlaced and not untimed:
            hidden |= np.isnan(stamps)  # a frame's second field
        unstamped = untimed or np.isnan(stamps[~hidden]).any()
        counted = bool(disordered or (unstamped and stream.codec_context.has_b_frames))
        rates = [float(rate) for rate in (stream.guessed_rate, stream.average_rate) if rate] or [25]
        tick = float(stream.time_base)
        seconds = (self._dts if unstamped else stamps) * tick
        if np.isnan(seconds[~hidden]).any():
            seconds = self._end_to_end(rates)
        keys = self.keys[self.keys >= self.keys[self.keys <= first].max(initial=self.keys[0])]
        seconds = seconds + _joins(np.where(hidden, np.nan, seconds), keys, 1 / rates[0])
        hidden[: keys[0]] = True
        hidden |= seconds < seconds[first]
        shown = np.flatnonzero(~hidden)
        order = np.argsort(seconds[shown], kind="stable")
        times = seconds[shown[order]] - seconds[shown].min()
        shown = shown if counted else shown[order]
        if counted or not self._restartable:
            keys = keys[:1]
        # Frames that follow a key frame in the file but are shown before it need the one before.
        key_frames = np.searchsorted(seconds[shown], np.fmax.accumulate(seconds[keys]))
        # After a cut, a hidden key frame has a time that earlier packets also cover.
        key_frames = np.maximum(key_frames, np.cumsum(np.r_[False, ~hidden])[keys])
        key_frames[0] = 0
        stamped = np.flatnonzero(~np.isnan(stamps) & ~self._hidden)[::-1]
        last_length = self._lengths[stamped[stamps[stamped].argmax()]] if len(stamped) else 0
        times, duration = _evened(times, last_length * tick, rates)
        run_bytes = int(np.add.reduceat(self._sizes, keys).max())
        return Timeline(shown, times, duration, keys, key_frames, counted, interlaced, run_bytes)

    def _end_to_end(self, rates: list[float]) -> np.ndarray:
        """For packets with no times. The rate that FFmpeg guesses may be that of their fields."""
        tick = float(self._stream.time_base)
        lengths = np.where(self._lengths > 0, self._lengths * tick, 1 / rates[0])
        for rate in (*rates, float(self._stream.codec_context.framerate or 1)):
            lengths[np.abs(lengths - 1 / rate) < tick] = 1 / rate  # or rounding would add up
        return np.cumsum(lengths) - lengths


def _joins(seconds: np.ndarray, keys: np.ndarray, step: float) -> np.ndarray:
    """Where recordings were joined, the clock starts again. What to add, so that it runs on."""
    before = np.fmax.reduceat(seconds, keys)[:-1]
    jumps = np.zeros(len(seconds))
    jumps[keys[1:]] = np.where(seconds[keys[1:]] <= before, before + step - seconds[keys[1:]], 0)
    return jumps.cumsum()


def _evened(times: np.ndarray, last_length: float, rates: list[float]) -> tuple[np.ndarray, float]:
    """The times and the duration. A recording gets the same in every container."""
    for rate in rates:
        even = np.arange(len(times)) / rate
        if np.abs(times - even).max() <= _ROUNDING and last_length < 1.5 / rate:
            return even, len(times) / rate
    times = np.floor(times * 1000 + 0.500001) / 1000  # as the coarsest containers have them

    def on_grid(moments: Any, rate: float) -> bool:
        return np.abs(moments - np.round(moments * rate) / rate).max() <= _ROUNDING

    rate = next((r for r in _GRIDS if on_grid(times[:99], r) and on_grid(times, r)), 1000)
    ticks = np.round(times * rate)
    usual = float(np.median(np.diff(ticks))) / rate if len(times) > 1 else 0
    last = last_length or usual or 1 / rates[0]
    if on_grid(last, rate) and round(last * rate):
        return ticks / rate, (float(ticks[-1]) + round(last * rate)) / rate
    return ticks / rate, float(ticks[-1]) / rate + max(int(last * 1000 + 1e-6), 1) / 1000
