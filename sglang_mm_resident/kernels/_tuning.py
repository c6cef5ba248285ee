"""Launch settings from the table that `sglang-mm-resident kernels --tune` writes.

SGLANG_MM_RESIDENT_TUNING names the file. A kernel keeps its built-in settings for any shape that
the table lacks. Nothing is tuned while serving, and no setting depends on the token count.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sglang_mm_resident._switches import TUNING

VARIABLE = TUNING.variable
VERSION = 1

# Kernel name -> shape -> setting -> value.
Table = dict[str, dict[str, dict[str, int]]]
Settings = TypeVar("Settings", bound=type)

_settings_classes: dict[str, Any] = {}


def settings_of(kernel: str) -> Callable[[Settings], Settings]:
    """Declares a kernel's name in the table. The class has its defaults, and checks its values."""

    def declare(settings: Settings) -> Settings:
        _settings_classes[kernel] = settings
        return settings

    return declare


def tuned(kernel: str, shape: str) -> Any:
    """The kernel's settings, with whatever the table has for this shape."""
    path = TUNING.value
    entry = load(path).get(kernel, {}).get(shape, {}) if path else {}
    return _settings_classes[kernel](**entry)


@functools.cache
def load(path: str) -> Table:
    try:
        # From bytes, json detects the encoding and accepts a byte order mark.
        document = json.loads(Path(path).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{VARIABLE}: cannot read {path}: {error}") from None
    version = document.get("version") if isinstance(document, dict) else None
    if version != VERSION:
        raise ValueError(
            f"{VARIABLE}: {path} has version {version!r}, but this release reads version {VERSION}"
        )
    _check(document.get("kernels"), f"{VARIABLE}: {path}: kernels", depth=3)
    for kernel, shapes in document["kernels"].items():
        _check_settings(kernel, shapes, f"{VARIABLE}: {path}")
    return document["kernels"]


def save(path: Path, gpu: str, table: Table) -> None:
    document = {"version": VERSION, "gpu": gpu, "kernels": table}
    path.write_text(json.dumps(document, indent=2) + "\n")


def _check_settings(kernel: str, shapes: dict[str, dict[str, int]], where: str) -> None:
    if kernel not in _settings_classes:
        names = " and ".join(map(repr, _settings_classes))
        raise ValueError(f"{where}: no kernel is named {kernel!r}; there are {names}")
    for shape, entry in shapes.items():
        try:
            _settings_classes[kernel](**entry)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where}: {kernel}, {shape}: {error}") from None


def _check(node: object, where: str, depth: int) -> None:
    if depth == 0:
        if type(node) is not int or node < 1:
            raise ValueError(f"{where} must be a positive integer, not {node!r}")
    elif not isinstance(node, dict):
        raise ValueError(f"{where} must be an object, not {node!r}")
    else:
        for name, child in node.items():
            _check(child, f"{where}, {name}", depth - 1)
