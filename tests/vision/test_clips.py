"""The right frames are those that went in, as a player shows them."""

import ctypes
import gc
import io
import socket
import struct
import threading
import weakref
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision import clips, clips_file
from sglang_mm_resident._vision.clips import open_clip
from tests.vision.recording import (
    cropped,
    decode,
    interlaced,
    numbered,
    numbers,
    record,
    remux,
    spans,
    transparent,
)

PQ, HLG = 16, 18
B_FRAMES = {"x264-params": "bframes=3:b-adapt=0:keyint=5:scenecut=0"}
ONE_KEY = {"x264-params": "bframes=3:b-adapt=0:keyint=999:scenecut=0"}
OPEN_GOP = {"x264-params": "bframes=3:b-adapt=0:keyint=8:scenecut=0:open-gop=1"}
REFRESH = {"x264-params": "bframes=0:keyint=8:scenecut=0:intra-refresh=1"}
NO_B_FRAMES = {"x264-params": "bframes=0:keyint=5:scenecut=0"}
KINDS = [
    *[(c, "libx264", "yuv420p", B_FRAMES) for c in ("mp4", "mpegts", "matroska", "flv", "avi")],
    *[(c, "libx264", "yuv420p", B_FRAMES) for c in ("h264", "mpeg")],
    *[
        (c, "libx264", "yuv420p", o)
        for c in ("mp4", "mpegts")
        for o in (ONE_KEY, OPEN_GOP, REFRESH)
    ],
    *[(c, "libx264", "yuv420p", NO_B_FRAMES) for c in ("avi", "h264")],
    ("mpegts", "libx264", "yuv420p", {"x264-params": "interlaced=1:keyint=7"}),
    ("mp4", "libx264", "yuv444p10le", B_FRAMES),
    *[
        (c, "libx265", "yuv420p10le", {"x265-params": "keyint=8"})
        for c in ("mov", "mpegts", "hevc")
    ],
    ("webm", "libvpx", "yuv420p", {"g": "7"}),
    ("webm", "libvpx-vp9", "yuv420p", {"g": "7"}),
    ("mp4", "libsvtav1", "yuv420p", {"g": "16"}),
    *[(c, "mpeg4", "yuv420p", {"bf": "2", "g": "7"}) for c in ("avi", "mp4")],
    *[(c, "mpeg2video", "yuv420p", {"bf": "2", "g": "7"}) for c in ("mpeg", "mpegts")],
    ("asf", "wmv2", "yuv420p", {}),
    ("flv", "flv", "yuv420p", {}),
    ("avi", "mjpeg", "yuvj420p", {}),
    ("mov", "prores", "yuv422p10le", {}),
    ("matroska", "ffv1", "bgr0", {}),
    ("apng", "apng", "rgb24", {}),
]


@pytest.fixture(autouse=True)
def as_on_a_large_machine(monkeypatch):
    monkeypatch.setattr(clips, "_THREADS", 8)


def close(got, expected, levels=4):
    assert got.shape == expected.shape
    return np.abs(got.astype(int) - expected).mean() < levels


def flat(*colour, count=2):
    return np.full((count, 64, 96, len(colour)), colour, np.uint8)


@pytest.mark.parametrize(("container", "codec", "pix_fmt", "options"), KINDS, ids=str)
def test_each_frame_is_the_one_asked_for(container, codec, pix_fmt, options):
    frames = numbered(30)
    clip = open_clip(record(frames, container, codec, pix_fmt, rate=25, options=options))
    assert clip.size == (64, 96)
    assert clip.times.tolist() == [number / 25 for number in range(30)]
    assert clip.duration == 30 / 25
    assert close(decode(clip), frames)
    for indices in (list(range(30)), [29, 0, 7, 7, 22], *([n] for n in range(5, 30, 3))):
        assert numbers(decode(clip, indices)) == indices


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts", "flv"])
@pytest.mark.parametrize("rate", [30, Fraction(30000, 1001)])
def test_a_steady_clip_has_the_same_times_in_every_container(container, rate):
    clip = open_clip(record(numbered(60), container, rate=rate))
    assert clip.times.tolist() == [number / float(rate) for number in range(60)]
    assert clip.duration == 60 / float(rate)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
def test_uneven_times_are_kept(container):
    clip = open_clip(record(numbered(4), container, times=[0, 0.5, 1, 8], options=NO_B_FRAMES))
    assert clip.times.tolist() == pytest.approx([0, 0.5, 1, 8])
    assert 8 < clip.duration <= 15
    assert numbers(decode(clip)) == [0, 1, 2, 3]


def test_a_gif_keeps_its_delays_and_draws_each_frame_over_the_last():
    first, *rest = map(Image.fromarray, frames := numbered(4))
    first.save(file := io.BytesIO(), "GIF", append_images=rest, duration=[100, 500, 100, 2000])
    clip = open_clip(file.getvalue())
    assert [*clip.times, clip.duration] == pytest.approx([0, 0.1, 0.6, 0.7, 2.7])
    assert np.array_equal(decode(clip, [3, 2]), frames[[3, 2]])


@pytest.mark.parametrize("container", ["mp4", "mpegts", "matroska", "avi"])
def test_one_frame(container):
    clip = open_clip(record(numbered(6)[5:], container))
    assert clip.times.tolist() == [0]
    assert clip.duration > 0
    assert numbers(decode(clip, [0, 0])) == [5, 5]


@pytest.mark.parametrize("container", ["avi", "matroska"])
def test_a_title_in_a_windows_code_page(container):
    data = record(numbered(3), container, prepare=lambda s: s.metadata.update(title="Cafe noir"))
    assert b"Cafe noir" in data
    clip = open_clip(data.replace(b"Cafe noir", "Café noir".encode("cp1252")))
    assert numbers(decode(clip)) == [0, 1, 2]


def test_an_edit_list_hides_what_was_trimmed():
    def trim(packets):
        for packet in packets:
            shift = int(Fraction(7, 10) / packet.time_base)
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return packets

    clip = open_clip(remux(record(numbered(20), options=B_FRAMES), "mp4", trim))
    assert clip.times.tolist() == [number / 10 for number in range(13)]
    assert numbers(decode(clip)) == list(range(7, 20))


@pytest.mark.parametrize("options", [B_FRAMES, NO_B_FRAMES])
def test_an_edit_list_with_a_cut_in_the_middle(options):
    data = bytearray(record(numbered(30), options=options))
    at = data.rindex(b"elst")
    (delay,) = struct.unpack_from(">I", data, at + 16)
    tick = 10240 // 10
    edits = [(600, delay + 2 * tick, 1 << 16), (500, delay + 18 * tick, 1 << 16)]
    data[at + 8 : at + 24] = struct.pack(">7I", 2, *edits[0], *edits[1])
    for box in (b"moov", b"trak", b"edts", b"elst"):
        size = data.rindex(box) - 4
        struct.pack_into(">I", data, size, struct.unpack_from(">I", data, size)[0] + 12)
    clip, kept = open_clip(bytes(data)), [*range(2, 8), *range(18, 23)]
    with av.open(io.BytesIO(data)) as played:
        assert clip.times.tolist() == pytest.approx([frame.time for frame in played.decode()])
    assert numbers(decode(clip)) == kept
    assert [numbers(decode(clip, [index]))[0] for index in range(11)] == kept


def test_an_mp4_whose_times_overlook_its_b_frames():
    def in_order_of_decoding(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number * packet.duration
        return packets

    clip = open_clip(remux(record(numbered(20), options=B_FRAMES), "mp4", in_order_of_decoding))
    assert numbers(decode(clip, [1, 2, 11, 19])) == [1, 2, 11, 19]


@pytest.mark.parametrize(("options", "first"), [(B_FRAMES, 5), (OPEN_GOP, 8)])
def test_a_recording_that_starts_between_key_frames(options, first):
    data = record(numbered(20), "mpegts", options=options)
    clip = open_clip(data[spans(data)[2][0] :])
    assert clip.times[0] == 0
    assert numbers(decode(clip)) == list(range(first, 20))


def test_joined_recordings_play_one_after_the_other():
    parts = [record(part, "mpegts", options=B_FRAMES) for part in np.split(numbered(24), 2)]
    clip = open_clip(b"".join(parts))
    assert clip.times.tolist() == pytest.approx(np.arange(24) / 10)
    assert numbers(decode(clip)) == list(range(24))


def test_frames_of_another_size_are_fitted_into_the_first():
    parts = numbered(4), numbered(8, 128, 192)[4:], flat(255, 255, 255)[:, :, :32].copy()
    frames = decode(open_clip(b"".join(record(part, "mpegts") for part in parts)))
    assert close(frames[:8], numbered(8))
    between_bars = flat(0, 0, 0)
    between_bars[:, :, 32:64] = 255
    assert close(frames[8:], between_bars)


def test_frames_may_not_outgrow_the_memory_that_was_stated(monkeypatch):
    monkeypatch.setattr(clips, "_GROWTH", 0)
    clip = open_clip(record(numbered(20), "mpegts") + record(numbered(9, 256, 256), "mpegts"))
    with pytest.raises(Refusal, match="grow from 96 x 64 to 256 x 256"):
        decode(clip)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarters", range(4))
def test_the_display_matrix_turns_and_mirrors(quarters, mirrored):
    def prepare(stream):
        stream.set_display_rotation(90 * quarters, hflip=mirrored)

    clip = open_clip(record(frames := numbered(3), prepare=prepare))
    shown = np.rot90(frames, quarters, (1, 2))[:, :, :: -1 if mirrored else 1]
    assert clip.size == shown.shape[1:3]
    assert close(decode(clip), shown)


@pytest.mark.parametrize("quarters", [0, 1])
def test_wide_pixels_are_made_square(quarters):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90 * quarters)

    clip = open_clip(record(numbered(3), prepare=prepare))
    assert close(decode(clip), np.rot90(numbered(3, 64, 192), quarters, (1, 2)))


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("matrix", "tag"), [("ITU601", 6), ("ITU709", 1), ("BT2020", 9)])
def test_colour_range_and_matrix(pix_fmt, full, matrix, tag):
    def prepare(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, 1 + full

    frames = flat(30, 220, 60)
    convert = {"dst_colorspace": matrix, "dst_color_range": 1 + full}
    data = record(frames, pix_fmt=pix_fmt, prepare=prepare, convert=convert)
    assert close(decode(open_clip(data)), frames, 3)


def hdr(transfer, colour, primaries=9):
    def prepare(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, primaries

    data = record(flat(*colour), "mp4", "libx264rgb", "rgb24", prepare=prepare, options={"qp": "0"})
    return decode(open_clip(data))[0, 0, 0]


@pytest.mark.parametrize(("transfer", "white"), [(PQ, 0.58), (HLG, 0.75)])
def test_hdr_is_brought_to_an_ordinary_screen(transfer, white):
    """By ITU-R BT.2408, a grey card has 26 nits and a signal of 38%, where white has 203 nits."""
    card, white, brightest = (hdr(transfer, [round(255 * s)] * 3) for s in (0.38, white, 1))
    assert card.tolist() == pytest.approx([255 * (26 / 203) ** (1 / 2.4)] * 3, abs=2)
    assert 220 < white.min() <= white.max() < 230
    assert brightest.min() > 245


@pytest.mark.parametrize(("transfer", "colour"), [(PQ, (108, 90, 72)), (HLG, (122, 84, 54))])
def test_hdr_keeps_its_hue(transfer, colour):
    """FFmpeg's swscale turns (150, 90, 60) into these, and takes seconds to."""
    got = hdr(transfer, colour)
    assert got / got[0] == pytest.approx([1, 0.6, 0.4], abs=0.04)


def test_transparent_frames_are_shown_on_white():
    clip = open_clip(record(flat(0, 0, 255, 51), "mov", "png", "rgba"))
    assert np.array_equal(decode(clip), flat(204, 204, 255))


@pytest.mark.parametrize(("lost", "shown"), [(19, 18), (9, 8)])
def test_a_damaged_packet_leaves_the_frame_before_on_the_screen(lost, shown):
    data = bytearray(record(numbered(20), options=NO_B_FRAMES))
    start, end = spans(data)[lost]
    data[start:end] = b"\xff" * (end - start)
    clip = open_clip(bytes(data))
    assert numbers(decode(clip)) == [shown if n == lost else n for n in range(20)]
    assert numbers(decode(clip, [lost, 0])) == [shown, 0]


def test_a_damaged_key_frame_is_sought_from_the_one_before():
    data = bytearray(record(numbered(6), "mov", "png", "rgb24"))
    for start, end in spans(data)[2:5]:
        data[start:end] = bytes(end - start)
    assert numbers(decode(open_clip(bytes(data)), [2, 4, 5])) == [1, 1, 5]


@pytest.mark.parametrize(
    ("container", "muxer"),
    [("mp4", {"movflags": "frag_keyframe+empty_moov"}), ("matroska", None), ("mpegts", None)],
)
def test_a_file_cut_short_plays_as_far_as_it_goes(container, muxer):
    data = record(numbered(20), container, options=NO_B_FRAMES, muxer=muxer)
    clip = open_clip(data[: spans(data)[13][0] + 6])
    assert numbers(decode(clip)) == list(range(13))
    assert clip.duration == 1.3


def sound(container, codec):
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: sound("mp4", "aac"), "no video, only sound"),
        (lambda: sound("wav", "pcm_s16le"), "no video, only sound"),
        (lambda: record(numbered(20))[:900], "MP4 index is missing"),
        (lambda: b"\0\0\0\x18ftypheic", "Send it as an image"),
        (lambda: b"%PDF-1.7", "a PDF. Render each page"),
        (lambda: b"\x89PNG\r\n\x1a\n", "a picture. Send it as an image"),
        (lambda: b"words", "not a video in a known format. Send one file of MP4"),
        (lambda: b"", "empty"),
        (lambda: b"YUV4MPEG2 W14000 H14000 F25:1\nFRAME\n", "more than 178,956,970 pixels"),
    ],
)
def test_a_refusal_names_its_cause(make, cause):
    with pytest.raises(Refusal, match=cause):
        open_clip(make())


def test_too_many_frames(monkeypatch):
    monkeypatch.setattr(clips_file, "MAX_PACKETS", 10)
    assert len(open_clip(record(numbered(10))).times) == 10
    with pytest.raises(Refusal, match="more than 10 frames"):
        open_clip(record(numbered(11)))


def test_too_much_to_decode(monkeypatch):
    monkeypatch.setattr(clips, "_MAX_DECODED", 20 * 64 * 96)
    assert numbers(decode(open_clip(record(numbered(30), options=B_FRAMES)), [29])) == [29]
    with pytest.raises(Refusal, match="needs 30 frames of 96 x 64 decoded"):
        decode(open_clip(record(numbered(30), options=ONE_KEY)))


def test_an_upload_cannot_name_another_file_or_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.ts").write_bytes(record(numbered(5), "mpegts"))
    concat = b"ffconcat version 1.0\nfile private.ts\n"
    with av.open(io.BytesIO(concat)) as unguarded:
        assert len(list(unguarded.decode())) == 5
    with socket.create_server(("127.0.0.1", 0)) as listener:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n".format
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/private.ts"
        for upload in (concat, playlist(tmp_path / "private.ts").encode(), playlist(url).encode()):
            with pytest.raises(Refusal, match="a playlist"):
                open_clip(upload)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_decoding_stops_when_told_and_leaves_nothing():
    stop, seen = threading.Event(), []

    def resize(frames):
        seen.append(weakref.ref(frames))
        stop.set()
        return frames

    clip = open_clip(record(numbered(200), options=B_FRAMES))
    threads = threading.active_count()
    gc.disable()
    try:
        with pytest.raises(Refusal, match="stopped") as kept:
            clip.decode(range(200), resize, stop)
        assert 0 < len(seen) < 40
        assert kept.value and not any(frames() is not None for frames in seen)
    finally:
        gc.enable()
    assert threading.active_count() == threads


def heap_bytes():
    """In use outside Python, by glibc's count."""

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    info = ctypes.CDLL(None).mallinfo2
    info.restype = Info
    gc.collect()
    return info().counts[7]  # uordblks


def test_reading_only_the_start_of_a_clip_leaks_nothing():
    data, opens, growths = record(numbered(20), options=B_FRAMES), 100, []
    for _ in range(4):
        before = heap_bytes()
        for _ in range(opens):
            open_clip(data)
        growths.append(heap_bytes() - before)
    # Caches fill in some rounds, but a lost packet, of over 100 bytes, would show in all.
    assert min(growths) < 32 * opens


def test_only_the_packets_that_a_frame_needs_are_decoded(monkeypatch):
    fed, decoded = [], clips._decoded

    def watched(codec, run):
        return decoded(codec, (fed.append(item[0]) or item for item in run))

    data = record(numbered(100), "mpegts", options=NO_B_FRAMES)
    monkeypatch.setattr(clips, "_decoded", watched)
    assert numbers(decode(open_clip(data), [52, 96])) == [52, 96]
    assert sorted(fed) == [0, 50, 51, 52, 95, 96]


@pytest.mark.parametrize("container", ["mov", "mp4", "matroska", "webm"])
def test_a_containers_crop(container):
    clip = open_clip(cropped(frames := numbered(3), container, 8, 4, 56, 60))
    assert clip.size == (56, 48)
    assert close(decode(clip), frames[:, 4:60, 8:56])


def test_a_crop_comes_before_the_pixel_aspect_and_the_turn():
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)

    clip = open_clip(cropped(numbered(3), "mov", 0, 16, 60, 64, prepare=prepare))
    assert close(decode(clip), np.rot90(numbered(3, 64, 192)[:, 16:, :120], 1, (1, 2)))


def test_a_crop_that_does_not_fit_is_ignored():
    assert open_clip(cropped(numbered(3), "mov", 0, 0, 200, 64)).size == (64, 96)


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_ink_on_a_transparent_webm_is_shown_on_white(codec):
    clip = open_clip(transparent(ink := numbered(12)[..., 1], codec))
    assert close(decode(clip, [11, 0, 6]), 255 - ink[[11, 0, 6], ..., None].repeat(3, 3))


@pytest.mark.parametrize(("container", "codec"), [("h264", "libx264"), ("hevc", "libx265")])
@pytest.mark.parametrize("rate", [12, 15, Fraction(24000, 1001)])
def test_a_raw_stream_has_the_rate_of_its_frames(container, codec, rate):
    clip = open_clip(record(numbered(24), container, codec, rate=rate))
    assert [*clip.times, clip.duration] == pytest.approx(np.arange(25) / float(rate))


@pytest.mark.parametrize("rate", [12, 24, 60, Fraction(30000, 1001), 700])
def test_an_uneven_recording_has_the_same_times_in_every_container(rate):
    ticks = np.cumsum([0, *np.random.default_rng(0).choice([1, 2, 3, 7], 39)]).tolist()
    first, *others = (
        open_clip(record(numbered(40), container, "libvpx-vp9", rate=rate, ticks=ticks))
        for container in ("mp4", "webm", "ivf")
    )
    right = np.array(ticks) / float(rate)
    assert first.times == pytest.approx(right, abs=1e-3 if rate == 700 else 1e-9)
    for other in others:
        assert (other.times.tolist(), other.duration) == (first.times.tolist(), first.duration)


def test_an_interlaced_frame_shows_its_first_field():
    fields = np.zeros((2, 64, 96, 3), np.uint8)
    fields[0, :, :32] = fields[1, :, 64:] = 200
    clip = open_clip(interlaced(*fields))
    assert close(decode(clip, [1])[0], fields[0])


def test_wide_colours_are_converted():
    """CSS Color 4 gives sRGB's (200, 90, 40) as this in Display P3."""
    assert hdr(13, (187, 97, 54), 12).tolist() == pytest.approx([200, 90, 40], abs=3)
