"""Runs the two sides in alternating order, and saves each round as it ends."""

from collections.abc import Callable
from pathlib import Path

from ..errors import note
from . import guards
from .results import Measurement, Results, Round, Side, write


def run(
    results: Results, total: int, path: Path, measure: Callable[[Side, int], Measurement]
) -> None:
    """Add rounds to `results` until it has `total`."""
    while (number := len(results.rounds) + 1) <= total:
        # New prompts each round: a server that stays up caches images even across a flush.
        seed = max((round_.seed for round_ in results.rounds), default=0) + 1
        # The candidate opens, so its faults show early and cold disk caches never favour it.
        order: list[Side] = ["candidate", "baseline"] if number % 2 else ["baseline", "candidate"]
        measured: dict[str, Measurement] = {}
        for side in order:
            note(f"Round {number} of {total}: {results.setup.label(side)}")
            measured[side] = measure(side, seed)
            note(f"  {measured[side].output_throughput:,.1f} output tokens/s")
        round_ = Round(seed=seed, first=order[0], **measured)
        guards.check_same_work(round_)
        results.rounds.append(round_)
        write(path, results)
