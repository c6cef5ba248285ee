"""Values and defaults that several commands' options share."""

import itertools
from argparse import ArgumentTypeError
from pathlib import Path


def integer(text: str, least: int = 1, most: int | None = None) -> int:
    if (value := int(text)) < least:
        raise ArgumentTypeError(f"must be at least {least}")
    if most is not None and value > most:
        raise ArgumentTypeError(f"must be at most {most}")
    return value


def next_free(stem: str, suffix: str = "") -> Path:
    paths = (Path("results", f"{stem}-{number}{suffix}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
