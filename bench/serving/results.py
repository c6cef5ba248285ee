"""What a comparison asks for, and what it finds."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

from .presets import Workload

BASELINE, OURS = "stock", "ours"
# The bounds are far from any real figure, and keep every ratio and mean finite.
_Figure = Annotated[float, Field(gt=1e-12, lt=1e12)]
_Count = Annotated[int, Field(ge=0, lt=10**15)]


class Contender(BaseModel):
    """A server. Its flags come after those that all servers share."""

    name: str
    stock: bool
    flags: list[str] = []
    env: dict[str, str] = {}
    only: list[str] = []  # workloads; none means all
    url: str | None = None

    def takes(self, workload: Workload) -> bool:
        return not self.only or workload.name in self.only


class Setup(BaseModel):
    """Only measurements with one setup may share a file."""

    model: str | None
    server_flags: list[str]
    servers: list[Contender] = Field(min_length=2)  # the baseline first
    workloads: list[Workload] = Field(min_length=1)
    side_by_side: bool = False
    control: bool = False
    dataset_sha256: str | None = None

    @property
    def by_url(self) -> bool:
        return self.servers[0].url is not None


class Measurement(BaseModel):
    """One workload on one server."""

    output_throughput: _Figure
    mean_ttft_ms: _Figure
    median_itl_ms: _Figure
    input_tokens: _Count
    image_tokens: _Count
    output_tokens: _Count
    model: str
    sglang: str
    mm_resident: dict[str, Any] | None
    generator: dict[str, Annotated[float, Field(ge=0, lt=1e12)]]


class Row(BaseModel):
    """A row with a fault counts for nothing, whatever was measured."""

    seed: int  # the round
    workload: str
    server: str
    measurement: Measurement | None = None
    fault: str | None = None


@dataclass(frozen=True)
class Round:
    baseline: Measurement
    candidate: Measurement


@dataclass(frozen=True)
class Comparison:
    """One server against another, in the rounds in which both did the same work."""

    workload: Workload
    server: Contender
    rounds: list[Round]


class Results(BaseModel):
    setup: Setup
    machine: dict[str, str] = {}
    shape: str | None = None  # the weightless shape that the model matched, in older files
    differing_settings: list[str] = []
    rows: list[Row] = []

    def measured(self, workload: Workload, server: str) -> dict[int, Measurement]:
        return {
            row.seed: row.measurement
            for row in self.rows
            if (row.workload, row.server) == (workload.name, server)
            and row.measurement
            and not row.fault
        }

    def rounds(self, workload: Workload, server: str, baseline: str = BASELINE) -> list[Round]:
        pairs = self._pairs(workload, server, baseline)
        return [pair for pair in pairs if not _unequal_work(workload, pair)]

    def comparisons(self) -> list[Comparison]:
        """Each with the baseline."""
        return [
            Comparison(workload, server, rounds)
            for workload in self.setup.workloads
            for server in self.setup.servers[1:]
            if (rounds := self.rounds(workload, server.name))
        ]

    def faults(self) -> list[str]:
        found = [f"{row.server}: {row.fault}" for row in self.rows if row.fault]
        for workload in self.setup.workloads:
            for server in self.setup.servers[1:]:
                found += [
                    f"{BASELINE} and {server.name} did different work on {workload.name}: {counts}"
                    for pair in self._pairs(workload, server.name, BASELINE)
                    if (counts := _unequal_work(workload, pair))
                ]
        return list(dict.fromkeys(found))

    def _pairs(self, workload: Workload, server: str, baseline: str) -> list[Round]:
        first, second = self.measured(workload, baseline), self.measured(workload, server)
        return [Round(first[seed], second[seed]) for seed in first if seed in second]


def _unequal_work(workload: Workload, pair: Round) -> str | None:
    first, second = pair.baseline, pair.candidate
    # On Qwen3-VL, stock wraps a clip in two markers that the authors' processor leaves out.
    slack = 2 * workload.requests if workload.frames or workload.source == "replay" else 0
    if abs(first.input_tokens - second.input_tokens) > slack:
        return f"{first.input_tokens} and {second.input_tokens} input tokens"
    # A replayed request may stop where it likes.
    if first.output_tokens != second.output_tokens and workload.source != "replay":
        return f"{first.output_tokens} and {second.output_tokens} output tokens"
    return None
