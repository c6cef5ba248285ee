"""Clips written with PyAV, whose frames say which they are."""

import io
import struct
import threading
from fractions import Fraction

import av
import numpy as np

QUICK = {
    "libx264": {"preset": "veryfast", "crf": "12"},
    "libx265": {"preset": "ultrafast", "crf": "12"},
    "libvpx-vp9": {"cpu-used": "8", "deadline": "realtime"},
    "libsvtav1": {"preset": "12", "crf": "10", "svtav1-params": "lp=1"},
}


def numbered(count, height=64, width=96):
    """Eight stripes spell each frame's number in bits, over a mark in one corner."""
    bits = np.arange(count)[:, None] >> (np.arange(width) * 8 // width) & 1
    frames = np.empty((count, height, width, 3), np.uint8)
    frames[:] = (96 + 64 * bits)[:, None, :, None]
    frames[:, height // 2 :] = 60
    frames[:, height // 2 :, : width // 2] = (200, 60, 40)
    return frames


def numbers(frames):
    _, height, width, _ = frames.shape
    stripes = frames[:, height // 4, width // 16 :: width // 8, 1] > 128
    return (stripes << np.arange(8)).sum(1).tolist()


def record(
    frames,
    container="mp4",
    codec="libx264",
    pix_fmt="yuv420p",
    *,
    rate=10,
    times=None,
    ticks=None,
    options=None,
    muxer=None,
    prepare=lambda stream: None,
    convert=None,
):
    with av.open(file := io.BytesIO(), "w", format=container, options=muxer) as output:
        stream = output.add_stream(codec, rate, QUICK.get(codec, {}) | (options or {}))
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt, encoder.thread_count = pix_fmt, 1
        if codec == "libx265":
            extra = encoder.options.get("x265-params", "")
            # With B-frames, x265 gives a clip of one or two frames a random time of decoding.
            extra = "bframes=0" if len(frames) < 3 else extra
            encoder.options["x265-params"] = f"log-level=none:pools=none:{extra}"
        elif codec not in QUICK:
            encoder.bit_rate = 2_000_000
        if times is not None:
            encoder.time_base = Fraction(1, 1000)
        prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba" if pixels.shape[2] == 4 else "rgb24")
            frame = frame.reformat(format=pix_fmt, threads=1, **convert or {})
            frame.pts = number if times is None else round(times[number] * 1000)
            frame.pts = ticks[number] if ticks else frame.pts
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def remux(data, container, change=lambda packets: packets, muxer=None):
    with av.open(io.BytesIO(data)) as source:
        packets = [packet for packet in source.demux(video=0) if packet.size]
        with av.open(file := io.BytesIO(), "w", format=container, options=muxer) as output:
            stream = output.add_stream_from_template(source.streams.video[0])
            for packet in change(packets):
                packet.stream = stream
                output.mux(packet)
    return file.getvalue()


def spans(data):
    """Where each packet lies in the file."""
    with av.open(io.BytesIO(data)) as source:
        return [(p.pos, p.pos + p.size) for p in source.demux(video=0) if p.size]


def decode(clip, indices=None):
    indices = range(len(clip.times)) if indices is None else indices
    return clip.decode(indices, lambda frames: frames, threading.Event())


def box(name, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), name) + b"".join(parts)


def cropped(frames, container, left, top, right, bottom, **options):
    """PyAV writes no crop, so this adds one to the file."""
    height, width = frames[0].shape[:2]
    if container in ("mov", "mp4"):
        data = bytearray(record(frames, container, **options))
        offsets = left + right - width, 2, top + bottom - height, 2
        clap = box(b"clap", struct.pack(">8i", right - left, 1, bottom - top, 1, *offsets))
        for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
            at = data.rindex(name) - 4
            struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + len(clap))
        at = data.rindex(b"avcC") - 4
        return bytes(data[:at] + clap + data[at:])
    data = record(frames, container, "libvpx-vp9", muxer={"live": "1", "write_crc32": "0"})
    margins = zip(b"\xcc\xbb\xdd\xaa", (left, top, width - right, height - bottom), strict=True)
    added = b"".join(bytes([0x54, name, 0x81, margin]) for name, margin in margins)
    tracks = data.rindex(b"\x16\x54\xae\x6b")
    data, size = bytearray(data), data.index(bytes([0xB0, 0x81, width]), tracks)
    entry = tracks + 4 + 9 - data[tracks + 4].bit_length()
    for last_byte_of_length in (entry - 1, entry + 8, size - 1):
        data[last_byte_of_length] += len(added)
    return bytes(data[:size] + added + data[size:])


def transparent(ink, codec):
    frames = np.zeros((*ink.shape, 4), np.uint8)
    frames[..., 3] = ink
    return record(frames, "webm", codec, "yuva420p", options={"g": "5", "auto-alt-ref": "0"})


def interlaced(first, second):
    """PyAV's frames say that their odd lines come first."""
    woven = second.copy()
    woven[1::2] = first[1::2]
    return record([woven] * 3, options={"x264-params": "interlaced=1"})
