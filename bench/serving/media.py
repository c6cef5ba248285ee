"""Images and clips, as data URLs. Each seed gives a file that no other seed gives."""

import functools
import io
import string
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ..errors import BenchError, note
from ..harness.prompts import data_url

Size = tuple[int, int]
_STAMP = 16  # pixels of noise, square, that make a photograph or a page new
_UNREADABLE = (OSError, ValueError, Image.DecompressionBombError)
_BLOCK = 32  # pixels of one colour, square, in a clip
_SHEET = 1024  # pixels of print, square, which a larger image repeats
_LINE = 32


def image(size: Size, seed: Sequence[int], folder: str | None = None, text: bool = False) -> str:
    """A JPEG of a photograph in `folder`, or else of print, or else of noise."""
    random = np.random.default_rng(seed)
    width, height = (_STAMP, _STAMP) if folder or text else size
    picture = noise = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
    if folder:
        paths = photographs(folder)
        picture = _fitted(paths[random.integers(len(paths))], size).copy()
    elif text:
        columns, rows = (random.integers(_SHEET) + np.arange(side) for side in size)
        page = _sheet().take(rows, 0, mode="wrap").take(columns, 1, mode="wrap")
        picture = Image.fromarray(page).convert("RGB")
    if picture is not noise:
        picture.paste(noise)
    with tempfile.TemporaryFile() as file:  # Pillow lets other threads run only for a real file.
        picture.save(file, "JPEG", quality=85)
        file.seek(0)
        return data_url("image/jpeg", file.read())


@functools.cache
def _sheet() -> np.ndarray:
    """Black letters on white, of about 10 points at 200 dpi."""
    random, sheet = np.random.default_rng(0), Image.new("L", (_SHEET, _SHEET), 255)
    for top in range(0, _SHEET, _LINE):
        line = "".join(random.choice([*string.ascii_lowercase, *" " * 6], 90))
        ImageDraw.Draw(sheet).text((0, top), line, 0, font_size=26)
    return np.asarray(sheet)


def clip(size: Size, seed: Sequence[int], frames: int) -> str:
    """A GIF, which needs no video encoder, at the 2 frames a second that SGLang samples."""
    random = np.random.default_rng(seed)
    palette = random.bytes(3 * 256)
    blocks = (frames, max(2, size[1] // _BLOCK), max(2, size[0] // _BLOCK))
    stills = []
    for colours in random.integers(0, 256, blocks, np.uint8):
        stills.append(Image.fromarray(colours).resize(size, Image.Resampling.NEAREST))
        stills[-1].putpalette(palette)
    options = {"append_images": stills[1:], "duration": 500, "optimize": False}
    stills[0].save(file := io.BytesIO(), "GIF", save_all=True, **options)
    return data_url("video/gif", file.getvalue())


@functools.cache
def photographs(folder: str) -> list[Path]:
    if not Path(folder).is_dir():
        raise BenchError(f"{folder} is not a folder")
    paths, unreadable = [], []
    for path in sorted(Path(folder).rglob("*")):
        # macOS leaves a hidden "._name.jpg" beside each file that it copies.
        if path.is_file() and not path.name.startswith("."):
            try:
                Image.open(path).close()
                paths.append(path)
            except _UNREADABLE:
                unreadable.append(str(path.relative_to(folder)))
    if unreadable:
        names = ", ".join(unreadable[:20]) + ", ..." * (len(unreadable) > 20)
        note(f"warning: left out {len(unreadable)} in {folder} that Pillow cannot read: {names}")
    if not paths:
        raise BenchError(f"{folder} holds no image that Pillow can read")
    return paths


@functools.lru_cache(maxsize=64)
def _fitted(path: Path, size: Size) -> Image.Image:
    try:
        with Image.open(path) as original:
            return ImageOps.fit(ImageOps.exif_transpose(original).convert("RGB"), size)
    except _UNREADABLE as error:
        raise BenchError(f"cannot read the image {path}: {error}") from error
