"""The right pixels are those that a viewer shows."""

import gc
import io
import re
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps, TiffImagePlugin

from sglang_mm_resident._errors import Refusal
from sglang_mm_resident._vision.images import open_image
from tests.vision.recording import box, numbered, record

NOISE = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
PHOTO = Image.fromarray(NOISE)
RAMP = np.arange(256, dtype=np.uint8).reshape(8, 32)


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def shown(data):
    picture = open_image(data)
    (pixels,) = picture.decode(lambda frames: frames)
    assert pixels.shape == (*picture.size, 3) and pixels.dtype == np.uint8
    return pixels


def apart(got, expected):
    return np.abs(got.astype(int) - expected).max()


def oriented(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(width, height, bits, kind, rows, *chunks):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, kind, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    "format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "JPEG2000", "PPM"]
)
def test_plain_rgb_is_exactly_what_pillow_decodes(format):
    data = saved(PHOTO.resize((500, 300)), format)
    assert np.array_equal(shown(data), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(format, orientation):
    data = saved(PHOTO, format, exif=oriented(orientation))
    assert np.array_equal(shown(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert open_image(data).size == ((56, 40) if orientation >= 5 else (40, 56))


def test_orientation_after_a_pngs_pixels_is_found_without_decoding(monkeypatch):
    data = saved(PHOTO, "PNG")
    data = data[:-12] + chunk(b"eXIf", oriented(6).tobytes()[6:]) + data[-12:]
    assert np.array_equal(shown(data), np.rot90(NOISE, -1))
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert open_image(data).size == (56, 40)
    assert open_image(saved(PHOTO, "PNG")).size == (40, 56)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0\xff\xff", oriented(77)])
def test_damaged_exif_leaves_it_unturned(format, exif):
    assert np.array_equal(shown(saved(PHOTO, format, exif=exif)), shown(saved(PHOTO, format)))


@pytest.mark.parametrize("text", [b"72\0", b"7\0"])
def test_a_resolution_that_is_text(text):
    tags = (274, 3, 1, b"\6"), (282, 2, len(text), text), (296, 3, 1, b"\2")
    exif = b"Exif\0\0II*\0\x08\0\0\0\3\0" + b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    upright = np.rot90(shown(saved(PHOTO, "JPEG")), -1)
    assert np.array_equal(shown(saved(PHOTO, "JPEG", exif=exif + bytes(4))), upright)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "TIFF"), ("P", "PNG")],
)
def test_black_text_on_nothing_is_shown_on_white(mode, format):
    if mode == "P":
        text = Image.frombytes("P", (32, 8), RAMP.tobytes())
        text.putpalette(bytes(768))
        text.info["transparency"] = bytes(range(256))
    else:
        text = Image.new(mode, (32, 8))
        text.putalpha(Image.fromarray(RAMP))
    assert apart(shown(saved(text, format, lossless=True)), 255 - RAMP[..., None]) == 0


@pytest.mark.parametrize(
    ("bits", "kind", "row", "key", "other"),
    [
        (1, 0, b"\x40", b"\0\0", 255),
        (2, 0, b"\x60", b"\0\1", 170),
        (4, 0, b"\x12", b"\0\1", 34),
        (8, 0, b"\1\2", b"\0\1", 2),
        (16, 0, b"\1\1\2\2", b"\1\1", 2),
        (8, 2, b"\1\1\1\2\2\2", b"\0\1" * 3, 2),
        (16, 2, b"\1\2" * 3 + b"\2\2" * 3, b"\1\2" * 3, 2),
    ],
)
def test_a_colour_that_stands_for_transparent(bits, kind, row, key, other):
    data = png(2, 1, bits, kind, [row], chunk(b"tRNS", key))
    assert shown(data).tolist() == [[[255] * 3, [other] * 3]]


def test_a_gifs_transparent_index():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([0, 0, 0, 200, 0, 0])
    assert shown(saved(image, "GIF", transparency=0)).tolist() == [[[255] * 3, [200, 0, 0]]]


@pytest.mark.parametrize(
    ("samples", "format"),
    [
        *[(RAMP.astype("<u2") * 257, format) for format in ("PNG", "TIFF", "PPM", "JPEG2000")],
        ((RAMP.astype("u2") * 257).astype(">u2"), "TIFF"),
        (RAMP.astype("i4"), "TIFF"),
        (RAMP.astype("i4") * 1000 - 5000, "TIFF"),
        (RAMP.astype("f4"), "TIFF"),
        (RAMP.astype("f4") / 255, "TIFF"),
        (np.where(RAMP, RAMP * 40.0, np.nan).astype("f4"), "TIFF"),
    ],
)
def test_deep_grey_is_scaled_to_8_bits(samples, format):
    assert apart(shown(saved(Image.fromarray(samples), format)), RAMP[..., None]) == 0


def test_a_dark_16_bit_scan_stays_dark():
    assert shown(saved(Image.fromarray(RAMP.astype("u2") * 10), "PNG")).max() == 10


def test_a_16_bit_scan_in_which_zero_is_white():
    data = saved(Image.fromarray(RAMP.astype("u2") * 257), "TIFF")
    data = data.replace(*(struct.pack("<HHII", 262, 3, 1, black) for black in (1, 0)))
    assert apart(shown(data), 255 - RAMP[..., None]) == 0


@pytest.mark.parametrize(
    ("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "TIFF"), ("LAB", "TIFF")]
)
def test_other_colour_spaces(mode, format):
    image = Image.new("RGB", (16, 16), (200, 90, 40)).convert(mode)
    options = {"compression": "tiff_lzw"} if format == "TIFF" else {}
    assert apart(shown(saved(image, format, **options)), (200, 90, 40)) <= 2


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_FOR_BLUE = SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")


def profile(kind, space, connection, tag, body):
    header = struct.pack(
        ">I4xI4s4s4s12x4s", 144 + len(body), 2 << 24, kind, space, connection, b"acsp"
    )
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, tag, 144, len(body)) + body


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_profile_is_applied(format, mode):
    data = saved(PHOTO.convert(mode), format, icc_profile=RED_FOR_BLUE, lossless=True)
    assert apart(shown(data), NOISE[..., ::-1]) <= 1


def test_a_palettes_profile_is_applied():
    data = saved(image := PHOTO.quantize(), "PNG", icc_profile=RED_FOR_BLUE)
    assert apart(shown(data), np.asarray(image.convert("RGB"))[..., ::-1]) <= 1


def test_a_grey_profile_is_applied():
    linear = profile(b"mntr", b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
    data = saved(Image.new("L", (4, 4), 128), "PNG", icc_profile=linear)
    assert apart(shown(data), 188) <= 1


def test_a_printers_profile_is_applied():
    """This printer's cyan is a neutral grey of lightness 50, and its other inks are black."""
    identity = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    corners = b"".join(bytes([{0: 255, 8: 128}.get(inks, 0), 128, 128]) for inks in range(16))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + RAMP.tobytes() * 4 + corners + RAMP.tobytes() * 3
    icc = profile(b"prtr", b"CMYK", b"Lab ", b"A2B0", table)
    data = saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=icc)
    assert apart(shown(data), 119) <= 2


@pytest.mark.parametrize("icc", [SRGB, b"garbage", SRGB[:200]], ids=["srgb", "garbage", "cut"])
def test_an_srgb_or_damaged_profile_changes_nothing(icc):
    assert np.array_equal(shown(saved(PHOTO, "PNG", icc_profile=icc)), NOISE)


def test_a_phones_jpeg_shows_its_main_picture():
    extra = [Image.new("RGB", (8, 8))]
    data = saved(PHOTO, "MPO", save_all=True, append_images=extra, exif=oriented(6))
    assert np.array_equal(shown(data), np.rot90(shown(saved(PHOTO, "JPEG")), -1))


def heic(pixels, quarters, more=b"\0\0\0\x08free"):
    """One HEVC frame in HEIF's boxes, since pi-heif cannot write."""

    with av.open(io.BytesIO(record([pixels], "mp4", "libx265"))) as movie:
        setup, frame = movie.streams[0].codec_context.extradata, bytes(next(movie.demux()))
    start, plain = box(b"ftyp", b"heic\0\0\0\0mif1heic"), bytes(4)
    size = box(b"ispe", plain, struct.pack(">II", *pixels.shape[1::-1]))
    properties = box(b"ipco", box(b"hvcC", setup), size, box(b"irot", bytes([quarters])), more)
    meta = box(
        b"meta",
        plain,
        box(b"hdlr", bytes(8), b"pict", bytes(13)),
        box(b"pitm", plain, b"\0\1"),
        box(b"iloc", plain, struct.pack(">5HII", 0x4400, 1, 1, 0, 1, len(start) + 8, len(frame))),
        box(b"iinf", plain, b"\0\1", box(b"infe", b"\2\0\0\0\0\1\0\0hvc1\0")),
        box(b"iprp", properties, box(b"ipma", plain, b"\0\0\0\1\0\1\4\x81\2\x83\4")),
    )
    return start + box(b"mdat", frame) + meta


@pytest.mark.parametrize("quarters", [0, 3])
def test_a_phones_heic(quarters):
    pixels = numbered(6)[5]
    assert np.abs(shown(heic(pixels, quarters)) - np.rot90(pixels, quarters).astype(int)).mean() < 4


def test_a_tiffs_preview_is_no_page():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as pages:
        for image, reduced in ((PHOTO, 0), (PHOTO.reduce(4), 1)):
            image.save(pages, "TIFF", tiffinfo={254: reduced})
            pages.newFrame()
        data = file.getvalue()
    assert Image.open(io.BytesIO(data)).n_frames == 2
    assert np.array_equal(shown(data), NOISE)


def three(format):
    return saved(PHOTO, format, save_all=True, append_images=[PHOTO.rotate(9), PHOTO.rotate(20)])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (three("TIFF"), "TIFF of 3 pages. Send each page"),
        *[(three(format), "animation of 3 frames") for format in ("GIF", "PNG", "WEBP", "AVIF")],
        (saved(PHOTO, "PDF"), "a PDF. Render each page, and send it as an image"),
        (saved(PHOTO, "EPS"), "PostScript"),
        (b'<?xml version="1.0"?>\n<svg/>', "an SVG drawing"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (b"PK\3\4", "an Office document"),
        (record(numbered(2)), "a video. Send it as one"),
        (record(numbered(2), "matroska"), "a video. Send it as one"),
        (saved(PHOTO, "TGA"), "not an image in a known format. Send one of JPEG, PNG, WEBP, AVIF"),
        (b"", "empty"),
        (png(14000, 14000, 1, 0, []), "more than 178,956,970 pixels"),
        (saved(PHOTO, "JPEG").replace(b"\x08\0\x28\0\x38", b"\x08\x40\0\x40\0"), "16384 x 16384"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_header_alone_refuses(data, cause):
    with pytest.raises(Refusal, match=cause):
        open_image(data)


def test_a_callers_own_image_is_left_as_it_was():
    image = Image.open(io.BytesIO(saved(PHOTO, "PNG", exif=oriented(8))))
    for _ in range(2):
        assert np.array_equal(shown(image), np.rot90(NOISE))
    assert np.array_equal(image, NOISE)


def pictures_alive():
    images = [thing for thing in gc.get_objects() if issubclass(type(thing), Image.Image)]
    return sum(image.size == (321, 123) for image in images)


def test_a_full_size_picture_does_not_outlive_its_decoding():
    data = saved(PHOTO.resize((321, 123)), "PNG")
    gc.disable()
    try:
        alive = []
        open_image(data).decode(lambda frames: alive.append(pictures_alive()) or frames)
        assert alive == [0]
        cut_short = open_image(data[:-2000])
        with pytest.raises(Refusal, match="truncated") as kept:
            cut_short.decode(lambda frames: frames)
        assert kept.value and pictures_alive() == 0
    finally:
        gc.enable()


def test_what_follows_a_pngs_end_is_not_read():
    hidden = chunk(b"eXIf", oriented(6).tobytes()[6:])
    whole = saved(PHOTO, "PNG")
    assert np.array_equal(shown(whole + hidden), NOISE)
    assert np.array_equal(shown(whole[:-12] + bytes(1200) + hidden), NOISE)


@pytest.mark.parametrize(
    ("format", "options", "size"),
    [
        ("TIFF", {"dpi": (204, 98), "compression": "group4"}, (2244, 1728)),
        ("TIFF", {"dpi": (204, 196)}, (1122, 1728)),
        ("TIFF", {"dpi": (204, 408)}, (1078, 3456)),
        ("TIFF", {"dpi": (204, 98), "exif": oriented(6)}, (1728, 2244)),
        ("TIFF", {"resolution_unit": 1, "x_resolution": 2, "y_resolution": 1}, (2156, 1728)),
        *[(format, {"dpi": (200, 100)}, (2156, 1728)) for format in ("PNG", "JPEG", "BMP")],
        ("PNG", {"dpi": (200, 100), "exif": oriented(8)}, (1728, 2156)),
        *[("TIFF", {"dpi": dpi}, (1078, 1728)) for dpi in ((300, 299), (72, 1), (72, 0))],
    ],
)
def test_a_faxs_pixels_are_made_square(format, options, size):
    page = Image.new("1", (1728, 1078), 1)
    page.paste(0, (0, 0, 864, 539))
    pixels = shown(saved(page, format, **options))
    assert pixels.shape[:2] == size and (pixels < 128).mean() == pytest.approx(0.25, abs=0.001)


def tiff(*chain):
    """Each entry is an image, its further tags, and then the entries that hang from it."""
    data = bytearray(b"II*\0\0\0\0\0")

    def write(image, more, *children, following=0):
        tags = {256: image.width, 257: image.height, 258: 8, 262: 2, 277: 3} | more
        if children:
            tags[330] = write(*children[0])
        tags |= {273: len(data), 279: 3 * image.width * image.height}
        data.extend(image.tobytes())
        offset = len(data)
        fields = (struct.pack("<HHII", tag, 4, 1, tags[tag]) for tag in sorted(tags))
        data.extend(struct.pack("<H", len(tags)) + b"".join(fields) + struct.pack("<I", following))
        return offset

    first = 0
    for entry in reversed(chain):
        first = write(*entry, following=first)
    struct.pack_into("<I", data, 4, first)
    return bytes(data)


SMALL, PREVIEW = PHOTO.reduce(4), {254: 1}


@pytest.mark.parametrize(
    "chain",
    [
        [(SMALL, PREVIEW, (PHOTO, {}))],
        [(SMALL, {}, (PHOTO, {}))],
        [(SMALL, PREVIEW), (PHOTO, {})],
        [(SMALL, {255: 2}), (PHOTO, {})],
        [(PHOTO, {}, (SMALL, {}))],
        [(PHOTO, {}), (PHOTO.rotate(9), {254: 4})],
        [(SMALL, PREVIEW), (PHOTO, PREVIEW)],
        [(SMALL, PREVIEW | {274: 6}, (PHOTO.rotate(90, expand=True), {}))],
    ],
)
def test_a_tiffs_picture_is_found_behind_its_preview(chain):
    assert np.array_equal(shown(tiff(*chain)), NOISE)


@pytest.mark.parametrize(
    ("chain", "cause"),
    [
        ([(SMALL, PREVIEW, (PHOTO, {262: 32803}))], "camera's raw file"),
        ([(SMALL, PREVIEW, (PHOTO, {}))] * 2, "TIFF of 2 pages"),
        ([(PHOTO, {}, (PHOTO, {}))], "TIFF of 2 pages"),
    ],
)
def test_a_preview_never_stands_in_for_what_we_cannot_show(chain, cause):
    with pytest.raises(Refusal, match=cause):
        open_image(tiff(*chain))


def test_a_bigtiff():
    assert np.array_equal(shown(saved(PHOTO, "TIFF", big_tiff=True)), NOISE)
    with pytest.raises(Refusal, match="TIFF of 2 pages"):
        open_image(saved(PHOTO, "TIFF", big_tiff=True, save_all=True, append_images=[PHOTO]))


def tagged(format, colour, primaries, transfer):
    image = Image.new("RGB", (64, 64), colour)
    tags = bytes([primaries, transfer, 0, 1])
    if format == "PNG":
        return png(1, 1, 8, 2, [bytes(colour)], chunk(b"cICP", tags))
    if format == "JPEG":
        icc = profile(b"mntr", b"RGB ", b"XYZ ", b"cicp", b"cicp" + bytes(4) + tags)
        return saved(image, format, icc_profile=icc, quality=100)
    nclx = b"nclx" + struct.pack(">2H", primaries, transfer)
    if format == "HEIC":
        return heic(np.asarray(image), 0, box(b"colr", nclx, b"\0\6\0"))
    return re.sub(b"nclx....", lambda _: nclx, saved(image, format, quality=100), flags=re.DOTALL)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "AVIF", "HEIC"])
@pytest.mark.parametrize(("transfer", "white"), [(16, 148), (18, 191)])
def test_hdr_is_shown_as_in_a_clip(format, transfer, white):
    """By ITU-R BT.2408, a grey card has 26 nits and a signal of 38%, where white has 203 nits."""
    assert apart(shown(tagged(format, (97,) * 3, 9, transfer)), 108) <= 3
    assert apart(shown(tagged(format, (white,) * 3, 9, transfer)), 225) <= 4


@pytest.mark.parametrize("format", ["PNG", "AVIF", "HEIC"])
def test_wide_colours_are_converted(format):
    """CSS Color 4 gives sRGB's (200, 90, 40) as this in Display P3."""
    assert apart(shown(tagged(format, (187, 97, 54), 12, 13)), (200, 90, 40)) <= 4


@pytest.mark.parametrize(
    ("chunks", "grey"),
    [
        ([(b"cICP", b"\1\x08\0\1")], 188),
        ([(b"cICP", b"\1\x0d\0\0")], 130),
        ([(b"cICP", b"\1\x0d\0\1"), (b"gAMA", struct.pack(">I", 100_000))], 128),
        ([(b"gAMA", struct.pack(">I", 100_000))], 188),
        ([(b"gAMA", struct.pack(">I", 100_000)), (b"sRGB", b"\0")], 128),
        ([(b"gAMA", struct.pack(">I", 45_455))], 128),
        ([(b"gAMA", bytes(4)), (b"cHRM", bytes(32))], 128),
    ],
)
def test_a_pngs_own_curve(chunks, grey):
    assert apart(shown(png(1, 1, 8, 0, [b"\x80"], *(chunk(*c) for c in chunks))), grey) == 0


def with_property(avif, added):
    """One more for the main picture, whose pixels then lie further on."""
    data, more = bytearray(avif), len(added) + 1

    def grow(at, by):
        struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + by)

    grow(data.index(b"iloc") + 18, more)
    links = data.index(b"ipma")
    data[links + 14] += 1
    data.insert(links + 14 + data[links + 14], 0x80 + data[links + 14])
    for name, by in ((b"meta", more), (b"iprp", more), (b"ipco", more - 1), (b"ipma", 1)):
        grow(data.index(name) - 4, by)
    data[links - 4 : links - 4] = added
    return bytes(data)


def test_an_avifs_crop_and_pixel_aspect():
    whole = shown(data := saved(PHOTO, "AVIF"))
    clap = box(b"clap", struct.pack(">8i", 20, 1, 10, 1, -8, 1, 5, 1))
    assert np.array_equal(shown(with_property(data, clap)), whole[20:30, 10:30])
    assert shown(with_property(data, box(b"pasp", struct.pack(">2I", 2, 1)))).shape == (40, 112, 3)
