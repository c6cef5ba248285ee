"""The values that options take: workloads, servers, sizes and rates."""

import math
import re
import shlex
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..options import integer
from .presets import FORMS, PRESETS
from .results import Contender

Changes = dict[str, Any]  # to the fields of a Workload
_SIZES = {"360p": (640, 360), "720p": (1280, 720), "1080p": (1920, 1080), "4k": (3840, 2160)}
_ON_OFF = ("on", "off")
_NAME = re.compile(r"\w[\w.@%+-]*")


def _size(text: str) -> Changes:
    if found := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", text.lower()):
        return {"size": (int(found[2]), int(found[1])), "largest": None}
    if text.lower() not in _SIZES:
        raise ArgumentTypeError(f"must be {', '.join(_SIZES)} or HEIGHTxWIDTH")
    return {"size": _SIZES[text.lower()], "largest": None}


def _rate(text: str) -> Changes:
    if not 0 < (value := float(text.removesuffix("%"))) < math.inf:
        raise ArgumentTypeError("must be above 0, such as 7.5 or 80%")
    if text.endswith("%"):
        return {"rate": None, "share": value / 100}
    return {"rate": value, "share": None}


def _length(text: str) -> Changes:
    first, dash, last = text.partition("-")
    least = integer(first, 2)
    return {"output_tokens": least, "longest_output": integer(last, least) if dash else None}


def _one_of(text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
    return text


# Each is a flag for every preset, and a key for one: --preset short:num-prompts=64
OPTIONS: dict[str, tuple[str, str, Callable[[str], Changes]]] = {
    "num-prompts": ("N", "requests, or conversations", lambda t: {"prompts": integer(t)}),
    "max-concurrency": ("N", "requests in flight", lambda t: {"concurrency": integer(t)}),
    "request-rate": ("RATE", "arrivals a second, or a share of stock's capacity: 80%%", _rate),
    "output-len": ("N", "tokens in each reply, or a range: 16-192", _length),
    "form": ("FORM", ", ".join(FORMS), lambda t: {"form": _one_of(t, FORMS)}),
    "stream": ("on|off", "stream the replies", lambda t: {"stream": _one_of(t, _ON_OFF) == "on"}),
    "only": ("NAME[/NAME]", "measure only these servers", lambda t: {"only": (*t.split("/"),)}),
    "image-count": ("N", "images in each turn", lambda t: {"images": integer(t)}),
    "image-resolution": ("SIZE", "360p, 720p, 1080p, 4k or HEIGHTxWIDTH", _size),
    "image-dir": ("DIR", "your images, for noise", lambda t: {"image_dir": str(Path(t).resolve())}),
    "video-frames": ("N", "frames in each clip", lambda t: {"frames": integer(t, 4)}),
}


def option(key: str, text: str) -> Changes:
    try:
        return OPTIONS[key][2](text)
    except ValueError as error:
        raise ArgumentTypeError(f"{key} takes a number, not {text!r}") from error


def preset(text: str) -> tuple[str, Changes]:
    """NAME[:KEY=VALUE,...]"""
    name, _, settings = text.partition(":")
    _one_of(name, PRESETS)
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


def peer(text: str) -> Contender:
    """[NAME=]URL"""
    name, _, address = text.rpartition("=")
    return Contender(name=_name(name or "peer"), stock=False, peer=True, url=url(address))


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
