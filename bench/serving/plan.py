"""From the command line to the servers and workloads of a comparison."""

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from unittest import mock

from sglang_mm_resident import _plugin, _switches

from ..errors import BenchError
from . import media, specs
from .presets import CHAT, GREEDY, PRESETS, Workload
from .results import BASELINE, OURS, Contender, Setup

_NEEDS = {"images": "images", "image_dir": "images", "frames": "frames", "size": "media"}


def setup_of(args: Namespace, replayed: int = 0) -> Setup:
    workloads, model = _workloads(args, replayed), args.model_path
    presets = [each.preset for each in workloads]
    servers = _servers(args)
    names = [each.name for each in workloads]
    _require_distinct(names, "workloads", "Give one another, as in --preset short:name=other")
    for server in servers:
        if unknown := [name for name in server.only if name not in names]:
            raise BenchError(f"{server.name} is limited to {unknown[0]}, which is not in {names}")
    known = [server.name for server in servers]
    for workload in workloads:
        if unknown := [name for name in workload.only if name not in known]:
            raise BenchError(f"{workload.name} is limited to {unknown[0]}, which is not in {known}")
    if args.profile_server not in (None, *known):
        raise BenchError(f"--profile-server: no server is named {args.profile_server}")
    return Setup(
        model=str(Path(model).resolve()) if model and Path(model).exists() else model,
        server_flags=[] if args.ours_url else server_flags(presets, args.server_flags),
        servers=servers,
        workloads=workloads,
        side_by_side=args.side_by_side,
        control=args.control,
    )


def server_flags(presets: Sequence[str], given: list[str]) -> list[str]:
    on_cpu = "cpu" in presets and not _plugin.requested_device(given)
    return ["--device", "cpu", *given] if on_cpu else given


def _workloads(args: Namespace, replayed: int) -> list[Workload]:
    given = {key: getattr(args, key.replace("-", "_")) or {} for key in specs.OPTIONS}
    shared = {field: value for changes in given.values() for field, value in changes.items()}
    for key, changes in given.items():
        if not any(_fitting(PRESETS[name], changes) == changes for name, _ in args.preset):
            raise BenchError(f"--{key} means nothing to the chosen presets")
    workloads: list[Workload] = []
    for name, own in args.preset:
        preset = PRESETS[name].but(prompts=replayed) if name == "replay" else PRESETS[name]
        if _fitting(preset, own) != own:
            raise BenchError(f"preset {name} sends no such media as its settings describe")
        changes = _fitting(preset, shared) | own
        workload = preset.but(**{"name": _name(name, own)} | changes)
        if name == "replay" and workload.prompts > replayed:
            raise BenchError(f"{args.replay} has {replayed} requests, not {workload.prompts}")
        if workload.image_dir:
            media.photographs(workload.image_dir)
        if workload.share and not any(w.preset == name and not w.paced for w in workloads):
            unpaced = workload.but(name=_name(name, own), share=None, only=())
            workloads.append(unpaced)  # it finds stock's capacity
        if workload.paced:
            pace = f"{workload.share * 100:g}%" if workload.share else f"{workload.rate:g}"
            # A limit would hold requests back in the client, where their wait is not timed.
            workload = workload.but(
                name=own.get("name", f"{workload.name}@{pace}"),
                concurrency=changes.get("concurrency"),
            )
        workloads.append(workload)
    # A preset has one route for all its forms and servers, so that their figures compare.
    chats = {w.preset for w in workloads if args.peers or w.form != GREEDY or not w.stream}
    return [each.but(route=CHAT) if each.preset in chats else each for each in workloads]


def _name(preset: str, own: specs.Changes) -> str:
    stream = {True: "streamed", False: "unstreamed", None: ""}[own.get("stream")]
    return "-".join(filter(None, (preset, own.get("form"), stream)))


def _fitting(preset: Workload, changes: specs.Changes) -> specs.Changes:
    return {k: v for k, v in changes.items() if k not in _NEEDS or getattr(preset, _NEEDS[k])}


def _servers(args: Namespace) -> list[Contender]:
    second = f"{BASELINE} again" if args.control else OURS
    servers = {
        BASELINE: Contender(name=BASELINE, stock=True, url=args.stock_url),
        second: Contender(name=second, stock=args.control, url=args.ours_url),
    }
    if args.ours_url and not args.stock_url:
        del servers[BASELINE]
    further = [*args.servers, *args.peers]
    reserved = [BASELINE, second] if args.peers else []
    _require_distinct([*reserved, *(server.name for server in further)], "servers", "Rename one")
    for server in further:
        if server.name in (BASELINE, OURS) and server.stock != (server.name == BASELINE):
            raise BenchError(f"the name {server.name} is for --{server.name}")
        servers[server.name] = server
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(f"{_switches.PLUGIN.variable}_") and value.strip()
        if not args.ours_url  # a running server has its own
    }
    for server in servers.values():
        if not server.stock:
            server.env = _with_plain_switches(inherited | server.env)
    return list(servers.values())


def _with_plain_switches(env: Mapping[str, str]) -> dict[str, str]:
    """Each switch as 0 or 1, however it was spelt."""
    plain = dict(env)
    try:
        with mock.patch.dict(os.environ, env):  # a switch reads the environment
            plain |= {s.variable: str(int(s.on)) for s in _switches.ALL if s.variable in env}
    except ValueError as error:
        raise BenchError(str(error)) from error
    return plain


def _require_distinct(names: list[str], kind: str, advice: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise BenchError(f"{count} {kind} have the name {name}. {advice}.")
