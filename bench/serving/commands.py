"""What the command does: measure a comparison, or show a saved one."""

import contextlib
import fcntl
import hashlib
import json
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from sglang_mm_resident import _plugin

from .. import endpoint, replay
from ..errors import BenchError, note
from ..options import next_free
from . import machine, plan, results_file, rounds, sharegpt, stats, table
from .fleet import Fleet
from .measure import WARM_UP_SEED, Loader, inspect, warm_up_of
from .presets import Workload
from .results import Contender, Results, Row, Setup
from .traffic import Traffic


def compare(args: Namespace) -> int:
    path = args.output or next_free("serving", ".json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from error
    with tempfile.TemporaryDirectory(prefix="serving-") as scratch:
        setup, traffic = _inputs(args, Path(scratch))
        found = results_file.resume(path, setup)
        if found.rows:
            note(f"Resuming {path} after {len(found.rows)} measurements.")
        try:
            with contextlib.redirect_stdout(sys.stderr):  # SGLang prints as it goes
                _measure(args, found, traffic, path)
        except BaseException:
            if path.exists():
                note(f"The finished rows are saved. To go on, run again with --output {path}")
            raise
    note(f"Results: {path}")
    return show(path, args.check)


def show(path: Path, check: bool) -> int:
    found = results_file.read(path)
    print(table.render(found), flush=True)
    if found.comparisons():
        from . import plot  # Matplotlib is slow to import.

        try:
            plot.draw(found).savefig(picture := path.with_suffix(".png"))
            note(f"Plot: {picture}")
        except OSError as error:
            note(f"No plot: {error}")
    if found.faults():
        return 2
    return 1 if check and not stats.no_loss(found) else 0


def _inputs(args: Namespace, scratch: Path) -> tuple[Setup, Traffic]:
    entries = replay.read(args.replay) if args.replay else []
    bodies = [entry.body for entry in entries]
    setup = plan.setup_of(args, len(bodies))
    traffic = Traffic(setup.model or "", scratch / "sharegpt.json", entries)
    hashes = [hashlib.sha256(json.dumps(bodies).encode()).hexdigest()] if bodies else []
    if counts := [each.prompts for each in setup.workloads if each.source == "sharegpt"]:
        hashes.append(sharegpt.prepare(args.dataset_path, scratch / "sharegpt.json", max(counts)))
    setup.dataset_sha256 = " ".join(hashes) or None
    return setup, traffic


def _measure(args: Namespace, found: Results, traffic: Traffic, path: Path) -> None:
    setup, loader = found.setup, Loader(traffic, args.timeout)
    todo = list(rounds.remaining(found, args.rounds))
    folder = path.with_name(f"{path.stem}-logs")

    def measure(server: Contender, workload: Workload, seed: int, rate: float | None) -> Row:
        traffic.forget(workload, seed - 1)
        with fleet.ready(server, workload, loader) as url:
            return loader.measure(server, url, workload, seed, rate)

    traffic.salt = found.salt
    with Fleet(setup, folder, args.timeout, warm_up=not args.no_warm_up) as fleet:
        if starting := setup.side_by_side and (todo or args.profile_server):
            fleet.launch_all(profiled=bool(args.profile_server))
        _describe(found, traffic, path)
        if todo:
            _ = traffic.processor  # a model that cannot be loaded is named here
        if setup.kept_up:  # Do now what needs no server: they may be starting, or another's.
            for workload in setup.workloads if todo else ():
                traffic.of(warm_up_of(workload), WARM_UP_SEED)
            for seed, workload, _ in todo:
                if starting or seed == todo[0][0]:
                    traffic.of(workload, seed)
        if starting:
            note("The requests are ready.")
            fleet.await_all(loader)
        if args.lock:
            fcntl.flock(fleet.enter_context(args.lock.open("a")), fcntl.LOCK_EX)
        if setup.by_url and todo:
            fleet.await_all(loader)
        rounds.run(found, args.rounds, path, measure)
        if args.profile_server:
            _profile(found, args.profile_server, fleet, loader, folder)


def _describe(found: Results, traffic: Traffic, path: Path) -> None:
    """Finds every fault that can be found without waiting for a server or loading one."""
    setup, infos = found.setup, []
    for server in setup.servers if setup.by_url else ():
        taken = filter(server.takes, setup.workloads)
        try:
            seen = [inspect(each, server, str(server.url)) for each in taken]
        except BenchError as error:
            raise BenchError(f"{server.name} ({server.url}): {error}") from error
        infos += [] if server.peer else seen[:1]
    if not traffic.model and not infos:
        raise BenchError("give --model-path, since a peer does not name its tokenizer")
    traffic.model = traffic.model or infos[0]["tokenizer_path"]
    if len(infos) == 2:
        found.differing_settings = endpoint.differing_settings(*infos)
        if found.differing_settings:
            note(f"warning: the servers differ in {', '.join(found.differing_settings)}")
    facts = machine.describe()
    no_device = not setup.by_url and not _plugin.requested_device(setup.server_flags)
    if no_device and facts["gpu"] == machine.NO_GPU:
        raise BenchError("this machine has no GPU. Use --preset cpu, or add --device cpu.")
    if found.rows:
        results_file.require_same(path, found.machine, facts)
    found.machine = facts


def _profile(found: Results, name: str, fleet: Fleet, loader: Loader, folder: Path) -> None:
    server = next(each for each in found.setup.servers if each.name == name)
    workload = next(filter(server.takes, found.setup.workloads))
    timed = [each.generator["duration"] for each in found.measured(workload, name).values()]
    try:
        with fleet.ready(server, workload, loader) as url:
            folder = Path(tempfile.mkdtemp(prefix=f"{name}-profile-", dir=folder))
            loader.profile(url, workload, min(timed, default=0) * 0.4, folder)
        note(f"Profile of {name} on {workload.name}: {folder}")
    except BenchError as error:
        note(f"No profile of {name}: {error}")
