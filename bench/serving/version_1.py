"""Opens results files of version 1, which held one preset on two servers."""

from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from .presets import PRESETS
from .results import BASELINE, OURS, Contender, Measurement, Results, Row, Setup

_Side = Literal["baseline", "candidate"]


class _Setup(BaseModel):
    preset: Literal["image-720p", "sharegpt", "cpu"]
    model: str | None
    server_flags: list[str]
    switches: dict[str, bool]
    urls: dict[_Side, str] | None
    control: bool
    prompts: PositiveInt
    concurrency: PositiveInt
    dataset_sha256: str | None


class _Round(BaseModel):
    seed: int
    first: _Side
    baseline: Measurement
    candidate: Measurement


class _File(BaseModel):
    setup: _Setup
    machine: dict[str, str]
    differing_settings: list[str]
    rounds: list[_Round]


def migrate(document: dict[str, Any]) -> Results:
    old = _File.model_validate(document)
    asked, urls = old.setup, old.setup.urls or {}
    servers = {
        "baseline": Contender(name=BASELINE, stock=True, url=urls.get("baseline")),
        "candidate": Contender(
            name=f"{BASELINE} again" if asked.control else OURS,
            stock=asked.control,
            env={name: str(int(on)) for name, on in asked.switches.items()},
            url=urls.get("candidate"),
        ),
    }
    setup = Setup(
        servers=list(servers.values()),
        workloads=[PRESETS[asked.preset].but(prompts=asked.prompts, concurrency=asked.concurrency)],
        **asked.model_dump(include={"model", "server_flags", "control", "dataset_sha256"}),
    )
    rows = [
        Row(
            seed=each.seed,
            workload=asked.preset,
            server=servers[side].name,
            measurement=getattr(each, side),
        )
        for each in old.rounds
        for side in sorted(servers, key=lambda side: side != each.first)
    ]
    return Results(
        setup=setup, machine=old.machine, differing_settings=old.differing_settings, rows=rows
    )
