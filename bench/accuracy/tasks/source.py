"""Finds one split of a data set, on the hub or in a local copy, and yields its rows."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from ... import inputs
from ...errors import BenchError, note
from . import files

# `datasets` would infer them, and take MMMU's dev split for part of its validation split.
_LAYOUTS = (
    "**/{split}/" + files.SAVED,
    "**/{split}-*.parquet",  # a clone, or the hub's cache
    "**/*-{split}*.arrow",  # the cache of `load_dataset`
    "**/{folder}/" + files.SAVED,
    "**/{split}/*.parquet",  # the hub's converted branch
    "**/{split}.*",
)
_MEDIA = re.compile(r"(^|_)(image|img|picture|photo|video)s?(_?(\d+|url|path|file))?$")
# A spreadsheet's decimal comma, negative number or error value would pass for a phrase.
_UNCLEAR = re.compile(
    r"-?[\d. ]+,(\d\d?|\d{4,}) ?%?|-?0,\d+|\(\d[\d.,]*\)|\d[\d.,]*-|#[A-Z/0]+[!?]|#N/A|NaN"
)


@dataclass(frozen=True)
class Source:
    repo: str
    folders: tuple[str, ...]
    split: str
    columns: tuple[str, ...]
    images: tuple[str, ...] = ()  # These columns are yielded as bytes, or as None if empty.
    others: tuple[str, ...] = ()  # The data set has them, and no question needs them.
    aliases: Mapping[str, str] = field(default_factory=dict)  # Another copy's name -> ours.

    def rows(self, root: Path | None) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each row, after a description of its place for error messages."""
        root = root or inputs.download(self.repo, [*map(self._pattern, self.folders)])
        for path in self._find(root.expanduser()):
            rows = [(where, self._renamed(row)) for where, row in files.read(path)]
            present = dict.fromkeys(column for _, row in rows for column in row)
            if missing := [column for column in self.columns if column not in present]:
                raise BenchError(
                    f"{path} lacks the columns {missing} of {self.repo}; it has {list(present)}"
                )
            self._name_unused(path, [row for _, row in rows])
            for where, row in rows:
                if path.suffix.lower() in files.SPREADSHEETS:
                    for cell in filter(_UNCLEAR.fullmatch, (row.get(c, "") for c in self.columns)):
                        raise BenchError(f"{where}: {cell} is unclear. Write numbers like -1234.5")
                images = {name: _image(row.get(name), path, where, name) for name in self.images}
                yield where, dict.fromkeys(self.columns) | row | images

    def _name_unused(self, path: Path, rows: list[dict[str, Any]]) -> None:
        known = {*self.columns, *self.images, *self.others, *self.aliases}
        unused = sorted({name for row in rows for name in row.keys() - known if row[name]})
        if media := [name for name in unused if _MEDIA.search(name)]:
            raise BenchError(
                f"{path} has the column {media[0]}, which this task would not send. "
                "For requests of your own, use `accuracy replay`."
            )
        if unused:
            note(f"warning: this task does not use the columns {unused} of {path}")

    def _renamed(self, row: dict[str, Any]) -> dict[str, Any]:
        return {ours: row[name] for name, ours in self.aliases.items() if name in row} | row

    def _find(self, root: Path) -> list[Path]:
        if not root.exists():
            raise BenchError(f"{root} does not exist; it should be a copy of {self.repo}")
        if root.is_file() or (root / files.SAVED).is_file():
            return [root]
        root = self._snapshot(root)
        found = self._of_split(root)
        # Other folders, such as GSM8K's socratic/, ask the same questions again.
        ours = [path for path in found if set(self.folders) & set(path.relative_to(root).parts)]
        present = {part for path in ours for part in path.relative_to(root).parts}
        missing = [folder for folder in self.folders if folder not in present]
        # One subject alone is a choice, but several of them look like a download that broke off.
        if not found or 0 < len(missing) < len(self.folders) - 1:
            what = f" of {', '.join(missing)}" if found else ""
            raise BenchError(
                f"{root} lacks the {self.split} split{what}: a copy of {self.repo} has files "
                f"like {self._pattern(missing[0])}. Give all of it, one of its folders or one file."
            )
        _check_shards(ours or found)
        if len(self.folders) == 1:
            _check_one_folder(ours or found)
        return ours or found

    def _snapshot(self, root: Path) -> Path:
        """The current revision, if this is the hub's cache or one data set's folder in it."""
        if (cached := root / f"datasets--{self.repo.replace('/', '--')}").is_dir():
            root = cached
        if (root / "snapshots").is_dir() and (main := root / "refs" / "main").is_file():
            return root / "snapshots" / main.read_text().strip()
        return root

    def _of_split(self, root: Path) -> list[Path]:
        for layout in _LAYOUTS:
            patterns = {layout.format(split=self.split, folder=name) for name in self.folders}
            if found := [path for pattern in patterns for path in root.glob(pattern)]:
                return sorted(path.parent if path.name == files.SAVED else path for path in found)
        return []

    def _pattern(self, folder: str) -> str:
        return f"{folder}/{self.split}-*.parquet"


def _image(cell: object, path: Path, where: str, column: str) -> bytes | None:
    if cell is None or cell == "":
        return None
    if data := files.image_bytes(cell, path.parent):
        return data
    raise BenchError(f"{where}: {column} holds no image bytes, and names no file: {cell!r:.80}")


def _check_one_folder(paths: list[Path]) -> None:
    """Questions that are known by their row number would be asked twice without a word."""
    if paths[0].parent != paths[-1].parent:
        raise BenchError(f"both {paths[0]} and {paths[-1]} hold the split; give one of them")


def _check_shards(paths: list[Path]) -> None:
    """Shards are named SPLIT-00000-of-00002, so a partial download shows."""
    for folder, group in groupby(paths, key=lambda path: path.parent):
        shards = list(group)
        count = shards[0].stem.partition("-of-")[2].partition("-")[0]
        if count.isdecimal() and int(count) != len(shards):
            raise BenchError(
                f"{folder} has {len(shards)} shards; {shards[0].name} expects {int(count)}"
            )
