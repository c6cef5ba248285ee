"""The command line."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .. import command
from ..errors import exit_code
from ..options import integer
from . import specs
from .presets import DEFAULT, PRESETS

# The harness picks a loopback address, and a key would end up in the results file.
_RESERVED_FLAGS = ("--host", "--port", "--api-key", "--admin-api-key")


class _PresetNames(list[str]):
    """Lists the names in --help, while a value is a name with its settings."""

    def __contains__(self, value: object) -> bool:
        return isinstance(value, tuple) and value[0] in PRESETS


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 for a failed --check, 2 for an error, 130 when interrupted."""
    args = parse(argv)
    return exit_code(lambda: _run(args))


def _run(args: argparse.Namespace) -> int:
    from . import commands

    return commands.show(args.show, args.check) if args.show else commands.compare(args)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args, server_flags = parser.parse_known_args(argv)
    urls = args.stock_url or args.ours_url or args.peers
    if args.show:
        unused = [
            name.replace("_", "-")
            for name, value in vars(args).items()
            if name not in ("show", "check") and value != parser.get_default(name)
        ]
        if unused or server_flags:
            parser.error(f"--show takes only --check, not {(server_flags or unused)[0]}")
    elif urls and not args.ours_url:
        parser.error("--stock-url and --peer-url need --ours-url")
    elif urls and (args.check or args.control) and not args.stock_url:
        parser.error("--check and --control need --stock-url")
    elif urls and server_flags:
        parser.error(f"running servers take no SGLang flags: {' '.join(server_flags)}")
    elif urls and (args.side_by_side or args.servers):
        parser.error("--side-by-side, --stock and --ours start servers, so they take no URLs")
    elif not urls and args.no_warm_up:
        parser.error("--no-warm-up is for running servers")
    elif not urls and not args.model_path:
        parser.error("give --model-path, or --stock-url and --ours-url, or --show")
    args.preset = args.preset or [("replay" if args.replay else DEFAULT, {})]
    presets = {name for name, _ in args.preset}
    if args.dataset_path and "sharegpt" not in presets:
        parser.error("--dataset-path is for --preset sharegpt")
    if bool(args.replay) != ("replay" in presets):
        parser.error("--replay FILE and --preset replay go together")
    if args.output and args.output.suffix != ".json":
        parser.error("--output must end in .json; the plot goes beside it")
    if args.check and args.rounds == 1:
        parser.error("--check needs at least 2 rounds")
    if args.profile_server and not args.side_by_side:
        parser.error("--profile-server needs --side-by-side")
    for flags in (server_flags, *(server.flags for server in args.servers)):
        check_server_flags(parser, flags)
    args.server_flags = server_flags
    args.rounds = args.rounds or (3 if args.side_by_side else 4 if presets == {"cpu"} else 6)
    return args


def check_server_flags(parser: argparse.ArgumentParser, flags: Sequence[str]) -> None:
    for flag in flags:
        if (name := flag.partition("=")[0]) in _RESERVED_FLAGS:
            parser.error(
                f"leave out {name}: these servers get a free port on 127.0.0.1, and no key"
            )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=command("serving"),
        description="Compare our server's throughput and latency with stock SGLang's.",
        epilog="Any other flag goes to every server, as it would to SGLang's launcher.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model-path", "--model", metavar="MODEL", help="with URLs: a copy, for its tokenizer")
    add("--rounds", type=integer, metavar="N", help="(default: 6; side by side, 3)")
    add("--output", type=Path, metavar="FILE", help="resumed if it exists (results/serving-N.json)")
    add("--show", type=Path, metavar="FILE", help="print and plot a results file; measure nothing")
    add("--check", action="store_true", help="exit with 1 if ours is measurably worse than stock")

    add = parser.add_argument_group("workloads").add_argument
    add(
        "--preset",
        type=specs.preset,
        action="extend",
        nargs="+",
        choices=_PresetNames(PRESETS),
        help=f"(default: {DEFAULT}). For one preset alone, give options as in short:num-prompts=64",
    )
    for key, (metavar, meaning, _) in specs.OPTIONS.items():
        add(f"--{key}", type=partial(specs.option, key), metavar=metavar, help=meaning)
    add("--dataset-path", type=Path, metavar="FILE", help="a local ShareGPT file")
    add("--replay", type=Path, metavar="FILE", help="OpenAI chat requests, one JSON body a line")

    add = parser.add_argument_group("servers").add_argument
    add("--side-by-side", action="store_true", help="start all servers at once and keep them up")
    for kind, launcher in (("stock", "SGLang's"), ("ours", "our")):
        add(
            f"--{kind}",
            dest="servers",
            type=partial(specs.server, stock=kind == "stock"),
            action="append",
            default=[],
            metavar="'NAME[:PRESET,...] [VAR=VALUE ...] [FLAG ...]'",
            help=f"a further server on {launcher} launcher; the name {kind} changes that one",
        )
    add("--control", action="store_true", help="compare stock with stock, to see the noise")
    add("--stock-url", type=specs.url, metavar="URL", help="a running stock server; start none")
    add("--ours-url", type=specs.url, metavar="URL", help="a running server of ours")
    add(
        "--peer-url",
        dest="peers",
        type=specs.peer,
        action="append",
        default=[],
        metavar="[NAME=]URL",
        help="any running OpenAI-compatible server, such as vLLM",
    )
    add("--no-warm-up", action="store_true", help="for running servers that have had these loads")
    add("--profile-server", metavar="NAME", help="at the end, take a torch profile under load")
    add("--timeout", type=integer, default=1800, metavar="S", help="for a start or a load")
    add("--lock", type=Path, metavar="FILE", help="hold this file's flock while measuring")
    return parser
