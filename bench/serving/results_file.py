"""The results file. Every later release must open every earlier version."""

import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .. import inputs
from ..errors import BenchError
from .presets import NATIVE, PRESETS
from .results import BASELINE, OURS, Results, Setup

FORMAT = "sglang-mm-resident/serving"
VERSION = 3


def read(path: Path) -> Results:
    document = inputs.document(path, "is damaged, or is not JSON")
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BenchError(f"{path} is not a results file of bench.serving")
    if (version := document.get("version")) not in (1, 2, VERSION):
        raise BenchError(
            f"{path} has version {version!r}, and this release reads versions 1 to {VERSION}"
        )
    try:
        results = Results.model_validate(_from_version_1(document) if version == 1 else document)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise BenchError(f"{path} is damaged at {place}: {fault['msg']}") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise BenchError(f"{path} is damaged: {error!r}") from error
    if version != VERSION:  # These sent all but a replay to SGLang's own route.
        results.setup.workloads = [
            each if each.source == "replay" else each.but(route=NATIVE)
            for each in results.setup.workloads
        ]
    if damage := _damage(results):
        raise BenchError(f"{path} is damaged: it holds {damage}")
    return results


def _from_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """It held one preset on two servers."""
    setup, preset = old["setup"], old["setup"]["preset"]
    names = {"baseline": BASELINE, "candidate": f"{BASELINE} again" if setup["control"] else OURS}
    servers = [
        {"name": name, "stock": name != OURS, "url": (setup["urls"] or {}).get(side)}
        for side, name in names.items()
    ]
    servers[1]["env"] = {name: "1" if on else "0" for name, on in setup["switches"].items()}
    workload = dict(PRESETS[preset]) | {name: setup[name] for name in ("prompts", "concurrency")}
    rows = [
        {"seed": each["seed"], "workload": preset, "server": names[side], "measurement": each[side]}
        for each in old["rounds"]
        for side in sorted(names, key=lambda side: side != each["first"])
    ]
    return old | {"setup": setup | {"servers": servers, "workloads": [workload]}, "rows": rows}


def _damage(results: Results) -> str | None:
    keys = {(row.seed, row.workload, row.server) for row in results.rows}
    if not keys:
        return "no round"
    if len(keys) < len(results.rows):
        return "a round twice"
    workloads = {each.name for each in results.setup.workloads}
    servers = {each.name for each in results.setup.servers}
    for row in results.rows:
        if row.workload not in workloads or row.server not in servers:
            return f"a row for {row.workload} on {row.server}, which its setup does not name"
        if not row.measurement and not row.fault:
            return "a row with neither a measurement nor a fault"
    return None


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


def resume(path: Path, setup: Setup) -> Results:
    """What `path` holds, less the rows to measure again. Empty results if there is no file."""
    if not path.exists():
        # A peer's caches cannot be flushed, so it must not have seen the inputs in another run.
        peers = any(server.peer for server in setup.servers)
        return Results(setup=setup, salt=secrets.randbits(32) if peers else 0)
    saved = read(path)
    require_same(path, _flat(saved.setup), _flat(setup))
    saved.rows = [row for row in saved.rows if not row.fault]
    return saved


def require_same(path: Path, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    refuse(path, [f"{n} was {before.get(n)!r}, and is now {now.get(n)!r}" for n in changed])


def refuse(path: Path, changes: list[str]) -> None:
    if changes:
        raise BenchError(
            f"{path} holds another comparison ({'; '.join(changes[:5])}). Choose another --output."
        )


def _flat(setup: Setup) -> dict[str, Any]:
    fields = setup.model_dump()
    parts = fields["servers"] + fields["workloads"]
    names = {kind: [part["name"] for part in fields[kind]] for kind in ("servers", "workloads")}
    details = {f"{part['name']}'s {key}": value for part in parts for key, value in part.items()}
    return fields | names | details
