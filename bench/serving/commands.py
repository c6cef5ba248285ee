"""What the command does: measure a comparison, or show a saved one."""

import functools
import os
import tempfile
from argparse import Namespace
from pathlib import Path

from sglang_mm_resident import _plugin, _switches

from ..errors import BenchError, note
from . import endpoint, machine, results, rounds, sharegpt, stats, table
from .measure import inspect, measure
from .presets import PRESETS
from .results import Results, Setup


def compare(args: Namespace) -> int:
    preset, setup = PRESETS[args.preset], setup_of(args)
    path = args.output or results.next_free("serving", ".json")
    _require_writable(path)
    with tempfile.TemporaryDirectory(prefix="serving-") as scratch:
        dataset = None if preset.images else Path(scratch, "sharegpt.json")
        if dataset:
            setup.dataset_sha256 = sharegpt.prepare(args.dataset_path, dataset, setup.prompts)
        found = results.resume(path, _begin(setup))
        if found.rounds:
            note(f"Resuming {path} after round {len(found.rounds)}.")
        try:
            total = args.rounds or preset.rounds
            rounds.run(found, total, path, functools.partial(measure, setup, dataset))
        except BaseException:
            if path.exists():
                note(f"The finished rounds are saved. To go on, run again with --output {path}")
            raise
    note(f"Results: {path}")
    return show(path, args.check)


def show(path: Path, check: bool) -> int:
    from . import plot  # Matplotlib is slow to import.

    found = results.read(path)
    estimates = stats.estimate(found.rounds)
    picture = path.with_suffix(".png")
    try:
        plot.draw(found, estimates).savefig(picture)
        note(f"Plot: {picture}")
    except OSError as error:
        note(f"No plot: {error}")
    print(table.render(found, estimates))
    missed = (
        each.interval is None or (each.differs and (found.setup.control or each.gain < 1))
        for each in estimates
    )
    return 1 if check and any(missed) else 0


def setup_of(args: Namespace) -> Setup:
    preset, model = PRESETS[args.preset], args.model_path
    return Setup(
        preset=args.preset,
        model=str(Path(model).resolve()) if model and Path(model).exists() else model,
        server_flags=[] if args.stock_url else server_flags(args.preset, args.server_flags),
        switches={} if args.control else _chosen_switches(preset.moe, launch=not args.stock_url),
        urls={"baseline": args.stock_url, "candidate": args.ours_url} if args.stock_url else None,
        control=args.control,
        prompts=args.num_prompts or preset.prompts,
        concurrency=args.max_concurrency or preset.concurrency,
        dataset_sha256=None,
    )


def server_flags(preset: str, given: list[str]) -> list[str]:
    device = PRESETS[preset].device
    return ["--device", device, *given] if device and not _plugin.requested_device(given) else given


def _chosen_switches(moe: bool, launch: bool) -> dict[str, bool]:
    """A running server has its own switches: ours say only whether to expect the MoE kernel."""
    chosen = {_switches.MOE.variable: True} if moe else {}
    for switch in _switches.ALL:
        applies = switch is not _switches.PLUGIN and (launch or switch.variable in chosen)
        if applies and os.environ.get(switch.variable, "").strip():
            try:
                chosen[switch.variable] = switch.on
            except ValueError as error:
                raise BenchError(str(error)) from error
    return chosen


def _begin(setup: Setup) -> Results:
    """Finds every fault that can be found without a server start or a load run."""
    differing = []
    if setup.urls:
        infos = [inspect(setup, side, url) for side, url in setup.urls.items()]
        if differing := endpoint.differing_settings(*infos):
            note(f"warning: the servers differ in {', '.join(differing)}")
    facts = machine.describe()
    no_device = not setup.urls and not _plugin.requested_device(setup.server_flags)
    if no_device and facts["gpu"] == machine.NO_GPU:
        raise BenchError("this machine has no GPU. Use --preset cpu, or add --device cpu.")
    return Results(setup=setup, machine=facts, differing_settings=differing, rounds=[])


def _require_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from error
