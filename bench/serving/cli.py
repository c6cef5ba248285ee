"""The command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from ..errors import BenchError, note
from .presets import DEFAULT, PRESETS

# The harness picks a loopback address, and a key would end up in the results file.
_RESERVED_FLAGS = ("--host", "--port", "--api-key", "--admin-api-key")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 for a failed --check, 2 for an error, 130 when interrupted."""
    args = parse(argv)
    try:
        from . import commands

        return commands.show(args.show, args.check) if args.show else commands.compare(args)
    except (BenchError, OSError) as error:
        note(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        note("Interrupted.")
        return 130


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args, server_flags = parser.parse_known_args(argv)
    urls = args.stock_url or args.ours_url
    if args.show:
        unused = [
            name.replace("_", "-")
            for name, value in vars(args).items()
            if name not in ("show", "check") and value != parser.get_default(name)
        ]
        if unused or server_flags:
            parser.error(f"--show takes only --check, not {(server_flags or unused)[0]}")
    elif urls and not (args.stock_url and args.ours_url):
        parser.error("give both --stock-url and --ours-url")
    elif urls and server_flags:
        parser.error(f"running servers take no SGLang flags: {' '.join(server_flags)}")
    elif not urls and not args.model_path:
        parser.error("give --model-path, or --stock-url and --ours-url, or --show")
    if args.dataset_path and PRESETS[args.preset].images:
        parser.error("--dataset-path is for --preset sharegpt")
    if args.output and args.output.suffix != ".json":
        parser.error("--output must end in .json; the plot goes beside it")
    if args.check and args.rounds == 1:
        parser.error("--check needs at least 2 rounds")
    check_server_flags(parser, server_flags)
    args.server_flags = server_flags
    return args


def check_server_flags(parser: argparse.ArgumentParser, flags: Sequence[str]) -> None:
    for flag in flags:
        if (name := flag.partition("=")[0]) in _RESERVED_FLAGS:
            parser.error(
                f"leave out {name}: these servers get a free port on 127.0.0.1, and no key"
            )


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return value


def _url(text: str) -> str:
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if parts.scheme not in ("http", "https") or not parts.hostname or text.isdecimal():
        raise argparse.ArgumentTypeError("must look like http://127.0.0.1:30000")
    if parts.username:
        raise argparse.ArgumentTypeError("must hold no password; set OPENAI_API_KEY")
    return parts.geturl().rstrip("/").removesuffix("/v1")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.serving",
        description="Compare our server's throughput and latency with stock SGLang's.",
        epilog="Any other flag goes to both servers, as it would to SGLang's launcher.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--model-path",
        "--model",
        metavar="MODEL",
        help="with URLs: a local copy, for its tokenizer",
    )
    add("--preset", choices=PRESETS, default=DEFAULT, help=f"the workload (default: {DEFAULT})")
    for flag in ("--rounds", "--num-prompts", "--max-concurrency"):
        add(flag, type=positive, metavar="N", help="(default: the preset's)")
    add("--dataset-path", type=Path, metavar="FILE", help="a local ShareGPT file")
    add("--control", action="store_true", help="compare stock with stock, to see the noise")
    add("--stock-url", type=_url, metavar="URL", help="a running stock server; start none")
    add("--ours-url", type=_url, metavar="URL", help="a running server of ours")
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="the results file, resumed if it exists (default: results/serving-N.json)",
    )
    add("--show", type=Path, metavar="FILE", help="print and plot a results file; measure nothing")
    add(
        "--check",
        action="store_true",
        help="exit with 1 if ours is measurably worse, or if a control finds any difference",
    )
    return parser
