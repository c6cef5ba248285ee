"""Images and clips, as data URLs. Each seed gives a file that no other seed gives."""

import base64
import functools
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import BenchError, note

Size = tuple[int, int]
_STAMP = 16  # pixels of noise, square, that make a photograph new
_UNREADABLE = (OSError, ValueError, Image.DecompressionBombError)
_BLOCK = 32  # pixels of one colour, square, in a clip


def image(size: Size, seed: Sequence[int], folder: str | None = None) -> str:
    """A JPEG of noise, or of a photograph in `folder`."""
    random = np.random.default_rng(seed)
    width, height = (_STAMP, _STAMP) if folder else size
    picture = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
    if folder:
        paths = photographs(folder)
        stamp, picture = picture, _fitted(paths[random.integers(len(paths))], size).copy()
        picture.paste(stamp)
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return _url("image/jpeg", file)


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
    return _url("video/gif", file)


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


def _url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
