"""From any of Pillow's modes to 8-bit sRGB. Plain RGB passes through untouched."""

import contextlib
import io
import re
import struct
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

from sglang_mm_resident._vision import colours
from sglang_mm_resident._vision.colours import Convert
from sglang_mm_resident._vision.decoding import on_white

Tags = tuple[int, int, bool] | None  # primaries, transfer, and whether the range is full

# The many profiles that are called sRGB differ from each other by this many levels.
_SRGB_TOLERANCE = 3


def tags(image: Image.Image, parts: dict[bytes, Any]) -> Tags:
    """Those that outrank any profile. `parts` has the file's, which Pillow does not read."""
    if len(chunk := parts.get(b"cICP", b"")) == 4:
        return chunk[0], chunk[1], bool(chunk[3])
    if icc := image.info.get("icc_profile"):
        # A profile cannot describe HDR, so it may carry the tags too.
        found = re.search(b"cicp\0\0\0\0(.)([\x10\x12])\0", bytes(icc), re.DOTALL)
        return (ord(found[1]), ord(found[2]), True) if found else None
    if len(box := parts.get(b"nclx", b"")) >= 8:
        primaries, transfer = struct.unpack_from(">2H", box, 4)
        return primaries, transfer, True
    nclx = image.info.get("nclx_profile")
    return nclx and (nclx["color_primaries"], nclx["transfer_characteristics"], True)


def converter(image: Image.Image, tags: Tags) -> tuple[Convert | None, Convert | None]:
    """A function for any part of `image`, unless it is plain RGB. A file must not be loaded yet.

    A profile costs more than decoding, so a photo's is returned, to apply after the resize.
    """
    key = _transparent_key(image)
    to_8_bits = _scaler(image, key) if image.mode[0] in "IF" else None
    grey = Image.getmodebase(image.mode) == "L"
    mode = "L" if grey else "CMYK" if image.mode == "CMYK" else "RGB"
    if tags:
        profile = colours.from_tags(*tags)
    elif icc := image.info.get("icc_profile"):
        profile = None if image.mode == "LAB" else _profile(icc, mode)
    else:
        stated = {} if "srgb" in image.info else image.info
        gamut = tuple(stated.get("chromaticity", colours.SRGB))
        profile = colours.from_gamma(stated.get("gamma", 0), gamut)
    if image.mode == "RGB" and key is None:
        return None, profile

    def convert(part: Image.Image) -> Image.Image:
        if to_8_bits:
            part = to_8_bits(part)
        elif key is not None:
            part.info["transparency"] = key
        alpha = None
        if part.has_transparency_data:
            part = part.convert("LA" if part.mode == "La" else "RGBA")
            alpha = part.getchannel("A")
        if profile:
            part = profile(part.convert(mode))
        elif part.mode != "RGB":
            part = part.convert("RGB")
        return part if alpha is None else on_white(part, alpha)

    return convert, None


def _transparent_key(image: Any) -> Any:
    """Pillow brings a PNG's samples to 8 bits, but not the colour that stands for transparent."""
    key = image.info.get("transparency")
    if key is None or image.format != "PNG" or not image.tile:
        return key
    stored = image.tile[0][3]
    if stored == "RGB;16B":
        return tuple(sample >> 8 for sample in key)
    top = {"L;2": 3, "L;4": 15}.get(stored)
    return key * 255 // top if top and key <= top else key


def _scaler(image: Image.Image, key: int | None) -> Convert:
    """For grey of more than 8 bits, which Pillow would clip."""
    tags = getattr(image, "tag_v2", {})
    black: float
    white: float
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        black, white = 0, 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:
        black, white = _range(image)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:
        black, white = white, black

    def scale(part: Image.Image) -> Image.Image:
        samples = np.asarray(part)
        levels = (samples.astype(np.float64) - black) * (255 / (white - black))
        levels = np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)
        if key is not None:
            levels[samples == key] = 255
        return Image.fromarray(levels)

    return scale


def _range(image: Image.Image) -> tuple[float, float]:
    """Floats and 32-bit integers state no white: take the usual one that fits, or stretch them."""
    samples = np.asarray(image)
    finite = np.isfinite(samples)
    low = float(samples.min(where=finite, initial=0))
    high = float(samples.max(where=finite, initial=0))
    # Filters leave floats a little outside 0 to 1.
    if image.mode == "F" and low >= -0.5 and high <= 1.5:
        return 0, 1
    return (0, 255) if low == 0 and high <= 255 else (low, high)


def _profile(icc: bytes, mode: str) -> Convert | None:
    """None where the profile is sRGB's. Viewers also ignore one that is damaged or does not fit."""
    with contextlib.suppress(ImageCms.PyCMSError, OSError, TypeError):
        ends = ImageCms.ImageCmsProfile(io.BytesIO(icc)), ImageCms.createProfile("sRGB")
        # Without its tables, a transform is slow to apply but quick to build.
        trial = ImageCms.buildTransform(*ends, mode, "RGB", flags=ImageCms.Flags.NOOPTIMIZE)
        bands = Image.getmodebands(mode)
        grid = np.indices((4,) * bands, np.uint8).reshape(bands, -1).T * np.uint8(64) + np.uint8(40)
        probe = Image.frombytes(mode, (len(grid), 1), grid.tobytes())
        shift = np.asarray(trial.apply(probe), int) - np.asarray(probe.convert("RGB"))
        if np.abs(shift).max() > _SRGB_TOLERANCE:
            return ImageCms.buildTransform(*ends, mode, "RGB").apply
    return None
