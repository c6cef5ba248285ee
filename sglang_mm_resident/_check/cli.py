"""Says which features a launch would get, or fails a running server that lacks some."""

import argparse
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from urllib.parse import urlsplit

from sglang_mm_resident import __version__, _launch
from sglang_mm_resident._check import rollout, router
from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._features import FEATURES, Verdict
from sglang_mm_resident._switches import PLUGIN

_DESCRIPTION = """With the launcher's flags and environment, on the machine that will serve: print
which features would be on, and why not. It loads no weights. With --url: print the same of a
running server, and exit with 1 if our plugin is absent, or if a feature that should serve is off
or leaves work to stock code for a cause that lies in the launch. Given a router, do so for each
worker, and exit with 1 if the router drops a request's cache_salt or media options."""
_AT_START_UP = "A launch also checks each kernel on the device, and our pixels against the model's."
_WORKERS_AT_ONCE = 32


def main(name: str, argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog=name,
        usage="%(prog)s (--model-path MODEL [the launcher's other flags] | --url URL)",
        description=_DESCRIPTION,
        allow_abbrev=False,
    )
    parser.add_argument("--url", type=_url, help="a server or router; OPENAI_API_KEY holds its key")
    ours, flags = parser.parse_known_args(argv)
    if bool(ours.url) == bool(flags):
        parser.error("give either the launcher's flags or --url")
    try:
        return _check_url(ours.url) if ours.url else _check_launch(flags)
    except (LaunchError, rollout.NoReport) as error:
        print(f"FAILED: {error}", file=sys.stderr)
        return 1


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise argparse.ArgumentTypeError("must look like http://host:port")
    if parts.password:
        raise argparse.ArgumentTypeError("must hold no password; set OPENAI_API_KEY")
    return text.rstrip("/")


def _table(verdicts: Mapping[str, Verdict]) -> str:
    rows = [("Feature", "State", "Why"), *((f.name, *verdicts[f.name]) for f in FEATURES)]
    names, states = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(f"{n:<{names}}  {state:<{states}}  {why}".rstrip() for n, state, why in rows)


def _check_url(url: str) -> int:
    workers = router.workers(url)
    faults = list(_router_faults(url, workers) if workers else _shown(url, rollout.fetch(url)))
    for fault in faults:
        print(f"FAILED: {fault}", file=sys.stderr)
    if not faults:
        routed = ", and the router passes on salts and media options" if workers else ""
        print(f"Passed: every feature that should serve does{routed}.")
    return 1 if faults else 0


def _shown(url: str, report: rollout.Report) -> Iterator[str]:
    """Prints a server's table, and returns its faults."""
    print(f"sglang-mm-resident {report.get('version')} at {url}\n")
    print(_table(rollout.verdicts(report)), "", *rollout.notes(report), sep="\n", flush=True)
    return rollout.faults(report)


def _router_faults(url: str, workers: dict[str, str]) -> Iterator[str]:
    with ThreadPoolExecutor(_WORKERS_AT_ONCE) as threads:
        reports = {worker: threads.submit(rollout.fetch, worker) for worker in workers}
    media_by_model = {}
    for worker, fetched in reports.items():
        try:
            report = fetched.result()
        except rollout.NoReport as error:
            yield str(error)
        else:
            yield from (f"{worker}: {fault}" for fault in _shown(worker, report))
            media_by_model[workers[worker]] = rollout.verdicts(report)["media"].state == "on"
    for model, media in media_by_model.items():
        yield from router.faults(url, model, media)


def _check_launch(flags: list[str]) -> int:
    if not _launch.switch_on():
        off = Verdict("off", f"{PLUGIN.variable} is off")
        print(_table({feature.name: off for feature in FEATURES}))
        return 0
    sglang = _launch.load_sglang(flags)
    try:
        server_args = sglang.prepare_server_args(["--log-level", "warning", *flags])
        server_args.resolve_once()
        server_args.check_server_args()
    except Exception as error:  # SGLang refuses flags with errors of many types
        raise LaunchError(f"SGLang would not launch on this machine: {error!r}") from error

    # Resolving sets variables that SGLang's modules read on import.
    from sglang_mm_resident._srt.forecast import forecast

    launch = forecast(server_args)
    print(f"sglang-mm-resident {__version__}, SGLang {version('sglang')}: {launch.subject}\n")
    print(_table(launch.verdicts), _AT_START_UP, sep="\n\n")
    return 0
