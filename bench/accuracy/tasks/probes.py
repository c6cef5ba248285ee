"""Generated requests that take all of our paths, and in which a small fault shows.

A wrong rotation grows with distance, so they open with long notes. They all share those, and
some share a picture. The pictures have one size, so that one could be taken for another.
"""

import io
import itertools
import random
from collections.abc import Iterator

import PIL.Image

from ...replay import Entry
from .base import Image

PREFIX = "probe"
_WORDS = (
    "Ada Boris Chen Dara Emil Farah Goran Hana Ivo Jun Kofi Lena",
    "red blue green amber black white",
    "violin lamp kettle ladder map drum clock boat coat rope",
    "attic barn cellar garden kitchen harbour library mill",
)
_NOTES, _PICTURES, _SIDE = 130, 5, 112
_QUESTIONS: tuple[tuple[str, dict[str, list[str]]], ...] = (
    ("Where did Ada leave things? List them.", {}),
    ("Describe the picture.", {}),
    ("Copy the notes from the beginning.", {}),
    ("Who left something in the barn?", {"stop": [" the", ".", ":", "\n"]}),
)


def entries() -> Iterator[Entry]:
    chance = random.Random(0)
    notes = " ".join(
        "{} left the {} {} in the {}.".format(*(chance.choice(each.split()) for each in _WORDS))
        for _ in range(_NOTES)
    )
    pictures = [_picture(chance) for _ in range(_PICTURES)]
    for number, (url, (question, more)) in enumerate(itertools.product(pictures, _QUESTIONS), 1):
        content = [
            {"type": "text", "text": notes},
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": question},
        ]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 12 + number}
        yield Entry(f"{PREFIX} {number}", None, body | more)


def _picture(chance: random.Random) -> str:
    tiles, png = PIL.Image.frombytes("RGB", (4, 4), chance.randbytes(48)), io.BytesIO()
    tiles.resize((_SIDE, _SIDE), PIL.Image.Resampling.NEAREST).save(png, "PNG")
    return Image(png.getvalue(), "image/png").url()
