"""Reads one split of a data set's parquet files, from the hub or from a local copy."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import BenchError


@dataclass(frozen=True)
class Source:
    repo: str
    folders: tuple[str, ...]
    split: str
    columns: tuple[str, ...]

    def rows(self, root: Path | None) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each row, after a description of its place for error messages."""
        root = root or self._download()
        if not root.is_dir():
            raise BenchError(f"{root} is not a folder; it should be a copy of {self.repo}")
        files = {folder: sorted(root.glob(self._pattern(folder))) for folder in self.folders}
        if missing := [folder for folder, paths in files.items() if not paths]:
            raise BenchError(
                f"{root} lacks the {self.split} split of {', '.join(missing)}: "
                f"a copy of {self.repo} has files like {self._pattern(missing[0])}"
            )
        for paths in files.values():
            _check_shards(paths)
            for path in paths:
                for number, row in enumerate(self._read(path), start=1):
                    yield f"{path}, row {number}", row

    def _pattern(self, folder: str) -> str:
        return f"{folder}/{self.split}-*.parquet"

    def _download(self) -> Path:
        # datasets.load_dataset would also fetch the splits that we never read, gigabytes of them.
        from huggingface_hub import snapshot_download

        patterns = [self._pattern(folder) for folder in self.folders]
        try:
            return Path(snapshot_download(self.repo, repo_type="dataset", allow_patterns=patterns))
        except Exception as error:  # Its HTTP library's errors share no base with its own.
            raise BenchError(
                f"cannot download {self.repo} from the Hugging Face hub: {error}\n"
                "Give a local copy with --dataset-path."
            ) from error

    def _read(self, path: Path) -> list[dict[str, Any]]:
        import pyarrow
        import pyarrow.parquet

        try:
            table = pyarrow.parquet.ParquetFile(path).read()
        except (pyarrow.ArrowException, OSError) as error:
            with path.open("rb") as file:
                is_pointer = file.read(100).startswith(b"version https://git-lfs")
            cause = "it is a Git LFS pointer; run `git lfs pull`" if is_pointer else error
            raise BenchError(f"cannot read {path} as parquet: {cause}") from error
        if missing := [column for column in self.columns if column not in table.column_names]:
            raise BenchError(f"{path} lacks the columns {missing} of {self.repo}")
        if not table.num_rows:
            raise BenchError(f"{path} has no rows")
        rows: list[dict[str, Any]] = table.to_pylist()
        return rows


def _check_shards(paths: list[Path]) -> None:
    """The hub names shards SPLIT-00000-of-00002, so a partial download shows."""
    count = paths[0].stem.partition("-of-")[2].partition("-")[0]
    if count.isdecimal() and int(count) != len(paths):
        raise BenchError(
            f"{paths[0].parent} has {len(paths)} shards; {paths[0].name} expects {int(count)}"
        )
