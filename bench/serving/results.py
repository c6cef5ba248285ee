"""What a comparison asks for, and what it finds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, Field

from ..replay import OPTIONS_DIFFER
from .presets import Workload

BASELINE, OURS = "stock", "ours"
_SLACK = 0.05  # of the tokens, where equal work need not give equal counts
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
    peer: bool = False  # it need offer only OpenAI's routes

    def takes(self, workload: Workload) -> bool:
        wanted = not workload.only or self.name in workload.only
        return wanted and (not self.only or workload.name in self.only)


class Setup(BaseModel):
    """Only measurements with one setup may share a file."""

    model: str | None
    server_flags: list[str]
    servers: list[Contender] = Field(min_length=1)  # the baseline first, if there is one
    workloads: list[Workload] = Field(min_length=1)
    side_by_side: bool = False
    control: bool = False
    dataset_sha256: str | None = None

    @property
    def by_url(self) -> bool:
        return self.servers[0].url is not None

    @property
    def kept_up(self) -> bool:
        return self.side_by_side or self.by_url

    def pairs(self) -> list[tuple[Contender, Contender]]:
        """Each of SGLang's servers with the baseline, and then ours with each peer."""
        named = {server.name: server for server in self.servers}
        peers = [server for server in self.servers if server.peer]
        stock, ours = named.pop(BASELINE, None), named.get(OURS)
        found = [(server, stock) for server in named.values() if stock and not server.peer]
        return found + [(ours, peer) for peer in peers if ours]


class Measurement(BaseModel):
    """One workload on one server."""

    output_throughput: _Figure
    mean_ttft_ms: _Figure | None  # only a stream has these two
    median_itl_ms: _Figure | None
    input_tokens: _Count
    image_tokens: _Count
    output_tokens: _Count
    model: str
    sglang: str  # empty for a peer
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
    baseline: Contender
    rounds: list[Round]


class Results(BaseModel):
    setup: Setup
    machine: dict[str, str] = {}
    shape: str | None = None  # the weightless shape that the model matched, in older files
    differing_settings: list[str] = []
    salt: int = 0  # of the generated inputs
    rows: list[Row] = []

    def measured(self, workload: Workload, server: str) -> dict[int, Measurement]:
        return {
            row.seed: row.measurement
            for row in self.rows
            if (row.workload, row.server) == (workload.name, server)
            and row.measurement
            and not row.fault
        }

    def comparisons(self) -> list[Comparison]:
        kept = (
            replace(each, rounds=[pair for pair in each.rounds if not _unequal_work(each, pair)])
            for each in self._paired()
        )
        return [each for each in kept if each.rounds]

    def faults(self) -> list[str]:
        found = [f"{row.server}: {row.fault}" for row in self.rows if row.fault]
        for each in self._paired():
            both = f"{each.baseline.name} and {each.server.name}"
            found += [
                f"{both} did different work on {each.workload.name}: {counts}"
                for pair in each.rounds
                if (counts := _unequal_work(each, pair))
            ]
        return list(dict.fromkeys(found))

    def _paired(self) -> Iterator[Comparison]:
        for workload in self.setup.workloads:
            for server, baseline in self.setup.pairs():
                first, second = (self.measured(workload, each.name) for each in (baseline, server))
                rounds = [Round(first[seed], second[seed]) for seed in first if seed in second]
                yield Comparison(workload, server, baseline, rounds)


def _unequal_work(comparison: Comparison, pair: Round) -> str | None:
    workload, first, second = comparison.workload, pair.baseline, pair.candidate
    # On Qwen3-VL, stock wraps a clip in two markers that the authors' processor leaves out.
    slack: float = 2 * workload.requests if workload.frames or workload.source == "replay" else 0
    if comparison.baseline.peer:  # it may spell a chat or round an image's size in its own way
        slack += _SLACK * first.input_tokens
    if abs(first.input_tokens - second.input_tokens) > slack:
        counts = f"{first.input_tokens} and {second.input_tokens} input tokens"
        hint = f". If requests set max_pixels or the like: {OPTIONS_DIFFER}"
        return counts + hint * (workload.source == "replay")
    slack = 0 if workload.fixed_length else _SLACK * first.output_tokens
    if abs(first.output_tokens - second.output_tokens) > slack and workload.source != "replay":
        return f"{first.output_tokens} and {second.output_tokens} output tokens"
    return None
