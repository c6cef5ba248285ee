"""The results file. Every later release must open version 1."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from ..errors import BenchError

FORMAT = "sglang-mm-resident/serving"
VERSION = 1

Side = Literal["baseline", "candidate"]
_Figure = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Setup(BaseModel):
    """What was asked for. Only rounds with one setup may share a file."""

    preset: str
    model: str | None
    server_flags: list[str]
    switches: dict[str, bool]
    urls: dict[Side, str] | None
    control: bool
    prompts: PositiveInt
    concurrency: PositiveInt
    dataset_sha256: str | None

    def label(self, side: Side) -> str:
        if side == "baseline":
            return "stock"
        return "stock again" if self.control else "ours"

    def expects_ours(self, side: Side) -> bool:
        return side == "candidate" and not self.control


class Measurement(BaseModel):
    """One run of the load generator against one server."""

    output_throughput: _Figure
    mean_ttft_ms: _Figure
    median_itl_ms: _Figure
    input_tokens: int
    image_tokens: int
    output_tokens: int
    model: str
    sglang: str
    mm_resident: dict[str, Any] | None
    generator: dict[str, float]


class Round(BaseModel):
    seed: int
    first: Side
    baseline: Measurement
    candidate: Measurement


class Results(BaseModel):
    setup: Setup
    machine: dict[str, str]
    differing_settings: list[str]
    rounds: list[Round]


def read(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise BenchError(f"{path} is damaged, or is not JSON: {error}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BenchError(f"{path} is not a results file of bench.serving")
    if (version := document.get("version")) != VERSION:
        raise BenchError(
            f"{path} has version {version!r}, and this release reads version {VERSION}"
        )
    try:
        results = Results.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise BenchError(f"{path} is damaged at {place}: {fault['msg']}") from error
    seeds = [round_.seed for round_ in results.rounds]
    if not seeds or len(set(seeds)) < len(seeds):
        raise BenchError(f"{path} is damaged: it holds {'a round twice' if seeds else 'no round'}")
    return results


def write(path: Path, results: Results) -> None:
    """Replaces the file in one step, so that an interruption leaves the last complete one."""
    document = {"format": FORMAT, "version": VERSION, **results.model_dump()}
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(json.dumps(document, indent=1) + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def resume(path: Path, fresh: Results) -> Results:
    """`fresh`, with the rounds that `path` already holds."""
    if not path.exists():
        return fresh
    saved = read(path)
    before, now = (each.setup.model_dump() | each.machine for each in (saved, fresh))
    if changes := [
        f"{name} was {before.get(name)!r}, and is now {now.get(name)!r}"
        for name in before | now
        if before.get(name) != now.get(name)
    ]:
        raise BenchError(
            f"{path} holds another comparison ({'; '.join(changes)}). Choose another --output."
        )
    return fresh.model_copy(update={"rounds": saved.rounds})


def next_free(stem: str, suffix: str = "") -> Path:
    number = 1
    while (path := Path("results", f"{stem}-{number}{suffix}")).exists():
        number += 1
    return path
