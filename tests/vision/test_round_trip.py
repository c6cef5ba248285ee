"""Whatever Pillow and PyAV write, in any mode and container, comes back as it went in."""

import io
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision.clips import open_clip
from sglang_mm_resident._vision.images import open_image
from tests.vision.recording import decode, numbered, numbers, record

LOSSLESS = {
    "PNG": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"),
    "TIFF": ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "F", "CMYK"),
    "WEBP": ("RGB", "RGBA"),
    "BMP": ("1", "L", "P", "RGB"),
    "GIF": ("1", "L", "P"),
    "JPEG2000": ("L", "LA", "RGB", "RGBA", "I;16"),
    "PPM": ("1", "L", "RGB", "I;16"),
}
# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a.swapaxes(0, 1)[::-1],
    7: lambda a: a.swapaxes(0, 1)[::-1, ::-1],
    8: lambda a: a.swapaxes(0, 1)[:, ::-1],
}
# For each codec: its containers, pixel formats, and options that lose nothing.
CODECS = {
    "libx264rgb": (("mp4", "mov", "matroska", "mpegts", "flv"), ("rgb24",), {"qp": "0"}),
    "ffv1": (("matroska", "nut"), ("bgr0",), {}),
    "png": (("mov",), ("rgb24",), {}),
    "libx264": (("mp4", "matroska", "mpegts", "flv"), ("yuv420p", "yuv422p10le"), None),
    "libx265": (("mp4", "mpegts"), ("yuv420p", "yuv420p10le"), None),
    "libvpx-vp9": (("webm", "mp4"), ("yuv420p", "yuv444p"), None),
}


def painted(mode, rgb, alpha):
    """An image in `mode`, and the pixels that it stands for."""
    grey = rgb[..., 0]
    if mode == "1":
        return Image.fromarray(grey > 127), 255 * (grey > 127)[..., None]
    if mode == "P":
        palette = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
        image = Image.fromarray(grey)
        image.putpalette(palette.tobytes())
        return image, palette[grey]
    if mode == "CMYK":
        inks = np.dstack([255 - rgb, 0 * grey])
        return Image.frombytes(mode, grey.shape[::-1], inks.tobytes()), rgb
    if mode in ("I;16", "F"):
        samples = grey.astype("u2") * 257 if mode == "I;16" else grey.astype("f4") / 255
        return Image.fromarray(samples), grey[..., None]
    colour = rgb if "RGB" in mode else grey[..., None]
    if "A" not in mode:
        return Image.fromarray(rgb if mode == "RGB" else grey), colour
    on_white = 255 - (255 - colour.astype(float)) * alpha / 255
    return Image.fromarray(np.dstack([colour, alpha])), on_white.round()


@settings(max_examples=300)
@given(st.data(), st.sampled_from(sorted(LOSSLESS)), st.integers(1, 70), st.integers(1, 70))
def test_images(data, format, height, width):
    mode = data.draw(st.sampled_from(LOSSLESS[format]))
    orientation = data.draw(st.integers(1, 8)) if format in ("PNG", "TIFF", "WEBP") else 1
    draw = np.random.default_rng(data.draw(st.integers(0, 999)))
    upright = draw.integers(0, 256, (height, width, 4), np.uint8)
    image, _ = painted(mode, *np.split(STORED[orientation](upright).copy(), [3], 2))
    _, expected = painted(mode, *np.split(upright, [3], 2))
    exif = Image.Exif()
    exif[274] = orientation
    image.save(file := io.BytesIO(), format, exif=exif, lossless=True)

    picture = open_image(file.getvalue())
    assert picture.size == (height, width)
    got = picture.decode(lambda frames: frames)
    assert np.array_equal(got, np.broadcast_to(expected, (1, height, width, 3)))


@settings(max_examples=60)
@given(st.data(), st.sampled_from(sorted(CODECS)), st.integers(1, 24), st.integers(1, 12))
def test_clips(data, codec, count, key_every):
    containers, formats, lossless = CODECS[codec]
    container, pix_fmt = (data.draw(st.sampled_from(each)) for each in (containers, formats))
    gaps = st.lists(st.sampled_from([0.1, 0.2, 0.7]), min_size=count, max_size=count)
    times = np.cumsum(data.draw(gaps))
    quarters = data.draw(st.integers(0, 3)) if container in ("mp4", "mov", "matroska") else 0
    frames = numbered(count, 64, 64)
    if lossless is not None:
        frames = np.random.default_rng(count).integers(0, 256, (count, 18, 34, 3), np.uint8)
    file = record(
        np.rot90(frames, -quarters, (1, 2)).copy(),
        container,
        codec,
        pix_fmt,
        times=times - times[0],
        options={"g": str(key_every)} | (lossless or {}),
        prepare=lambda stream: stream.set_display_rotation(90 * quarters),
    )

    clip = open_clip(file)
    assert np.allclose(clip.times, times - times[0], atol=1e-3)
    assert clip.duration > clip.times[-1]
    indices = data.draw(st.lists(st.integers(0, count - 1), min_size=1, max_size=8))
    got = decode(clip, indices)
    if lossless is None:
        assert numbers(got) == indices
        assert np.abs(got - frames[indices].astype(int)).mean() < 5
    else:
        assert np.array_equal(got, frames[indices])


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts", "avi", "flv"])
def test_a_damaged_clip_gives_what_it_promised_or_names_a_cause(container):
    whole, draw = record(numbered(20), container, options={"g": "6"}), random.Random(0)
    served = 0
    for _ in range(12):
        data = bytearray(whole)
        for _ in range(draw.randint(1, 6)):
            data[draw.randrange(len(data))] = draw.randrange(256)
        try:
            clip = open_clip(bytes(data))
            frames = decode(clip)
        except Refusal as refusal:
            assert "could not be decoded" not in str(refusal)
            continue
        assert frames.shape == (len(clip.times), *clip.size, 3)
        assert clip.times[0] == 0 and (np.diff(clip.times) >= 0).all()
        assert clip.times[-1] < clip.duration < np.inf
        served += 1
    assert served > 6
