"""Loads the servers in turn, and prints and saves each row as it arrives."""

from collections.abc import Callable, Iterator
from pathlib import Path

from .. import features
from ..errors import BenchError, note
from . import results_file, stats, table
from .presets import Workload
from .results import BASELINE, Contender, Results, Row

Measure = Callable[[Contender, Workload, int, float | None], Row]


def remaining(results: Results, total: int) -> Iterator[tuple[int, Workload, Contender]]:
    done = {(row.seed, row.workload, row.server) for row in results.rows}
    for seed in range(1, total + 1):
        for workload in results.setup.workloads:
            servers = [server for server in results.setup.servers if server.takes(workload)]
            # The order rotates. Ours opens, so that cold disk caches never favour it.
            for turn in range(len(servers)):
                server = servers[(seed + turn) % len(servers)]
                if (seed, workload.name, server.name) not in done:
                    yield seed, workload, server


def run(results: Results, total: int, path: Path, measure: Measure) -> None:
    """On servers that stay up, a fault is saved and the rest go on. Otherwise it ends the run."""
    carry_on, shown = results.setup.kept_up, set()
    saved = {row.server: row.measurement.mm_resident for row in results.rows if row.measurement}
    for seed, workload, server in remaining(results, total):
        heading = f"Round {seed} of {total}: {server.name}, {workload.name}"
        if not carry_on:
            note(heading)
        try:
            row = measure(server, workload, seed, _rate(results, workload))
        except BenchError as error:
            row = Row(seed=seed, workload=workload.name, server=server.name, fault=str(error))
        if row.measurement and server.name in saved:
            changes = features.changes(saved[server.name], row.measurement.mm_resident)
            results_file.refuse(path, [f"on {server.name}, {each}" for each in changes])
        results.rows.append(row)
        faults = [fault for fault in results.faults() if fault not in shown]
        if faults and not carry_on:
            raise BenchError(faults[0])
        results_file.write(path, results)
        if row.measurement:
            note(f"{heading}: {table.brief(row.measurement)}")
        if faults or row.fault:
            note(": ".join([heading, "FAILED", *faults]))
            shown.update(faults)


def _rate(results: Results, workload: Workload) -> float | None:
    """A share is of stock's first round, so that the rate is the same in every round."""
    if not workload.share:
        return workload.rate
    for other in results.setup.workloads:
        if other.preset == workload.preset and not other.paced:
            first = list(results.measured(other, BASELINE).values())[:1]
            if capacity := stats.average(stats.REQUESTS, first):
                return workload.share * capacity * other.prompts / other.requests
    raise BenchError(f"{workload.name} needs stock's capacity, which was not measured")
