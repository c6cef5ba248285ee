"""The values that options take: workloads, servers, sizes and rates."""

import math
import re
import shlex
from argparse import ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from .presets import PRESETS
from .results import Contender

Changes = dict[str, Any]  # to the fields of a Workload
_SIZES = {"360p": (640, 360), "720p": (1280, 720), "1080p": (1920, 1080), "4k": (3840, 2160)}
_NAME = re.compile(r"\w[\w.@%+-]*")


def positive(text: str, least: int = 1) -> int:
    if (value := int(text)) < least:
        raise ArgumentTypeError(f"must be at least {least}")
    return value


def _size(text: str) -> Changes:
    if found := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", text.lower()):
        return {"size": (int(found[2]), int(found[1]))}
    if text.lower() not in _SIZES:
        raise ArgumentTypeError(f"must be {', '.join(_SIZES)} or HEIGHTxWIDTH")
    return {"size": _SIZES[text.lower()]}


def _rate(text: str) -> Changes:
    if not 0 < (value := float(text.removesuffix("%"))) < math.inf:
        raise ArgumentTypeError("must be above 0, such as 7.5 or 80%")
    if text.endswith("%"):
        return {"rate": None, "share": value / 100}
    return {"rate": value, "share": None}


# Each is a flag for every preset, and a key for one: --preset short:num-prompts=64
OPTIONS: dict[str, tuple[str, str, Callable[[str], Changes]]] = {
    "num-prompts": ("N", "requests, or conversations", lambda t: {"prompts": positive(t)}),
    "max-concurrency": ("N", "requests in flight", lambda t: {"concurrency": positive(t)}),
    "request-rate": ("RATE", "arrivals a second, or a share of stock's capacity: 80%%", _rate),
    "output-len": ("N", "tokens in each reply", lambda t: {"output_tokens": positive(t, 2)}),
    "image-count": ("N", "images in each turn", lambda t: {"images": positive(t)}),
    "image-resolution": ("SIZE", "360p, 720p, 1080p, 4k or HEIGHTxWIDTH", _size),
    "image-dir": ("DIR", "your images, for noise", lambda t: {"image_dir": str(Path(t).resolve())}),
    "video-frames": ("N", "frames in each clip", lambda t: {"frames": positive(t, 4)}),
}


def option(key: str, text: str) -> Changes:
    try:
        return OPTIONS[key][2](text)
    except ValueError as error:
        raise ArgumentTypeError(f"{key} takes a number, not {text!r}") from error


def preset(text: str) -> tuple[str, Changes]:
    """NAME[:KEY=VALUE,...]"""
    name, _, settings = text.partition(":")
    if name not in PRESETS:
        raise ArgumentTypeError(f"{name!r} is not one of {', '.join(PRESETS)}")
    changes: Changes = {}
    for setting in filter(None, settings.split(",")):
        key, _, value = setting.partition("=")
        if key not in (*OPTIONS, "name") or not value:
            raise ArgumentTypeError(f"{setting!r} should set one of name, {', '.join(OPTIONS)}")
        changes |= {"name": _name(value)} if key == "name" else option(key, value)
    return name, changes


def server(text: str, stock: bool) -> Contender:
    """NAME[:WORKLOAD,...] [VARIABLE=VALUE ...] [FLAG ...]"""
    try:
        head, *flags = shlex.split(text) or [""]
    except ValueError as error:
        raise ArgumentTypeError(f"{error} in {text!r}") from error
    name, _, only = head.partition(":")
    env = {}
    while flags and (found := re.fullmatch(r"(\w+)=(.*)", flags[0], re.DOTALL)):
        env[found[1]] = found[2]
        del flags[0]
    workloads = list(filter(None, only.split(",")))
    return Contender(name=_name(name), stock=stock, flags=flags, env=env, only=workloads)


def url(text: str) -> str:
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if parts.scheme not in ("http", "https") or not parts.hostname or text.isdecimal():
        raise ArgumentTypeError("must look like http://127.0.0.1:30000")
    if parts.username:
        raise ArgumentTypeError("must hold no password; set OPENAI_API_KEY")
    return parts.geturl().rstrip("/").removesuffix("/v1")


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ArgumentTypeError(f"needs a name of letters, digits and dashes, not {text!r}")
    return text
