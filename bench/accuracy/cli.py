"""The command line. It imports the rest only after parsing, so that --help is quick."""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from .. import command
from ..errors import exit_code
from ..options import integer

_TASKS = {
    "replay": "your own requests: store each reply with its log-probs",
    "mmmu": "MMMU validation: 900 exam questions with images",
    "chartqa": "ChartQA test: 2,500 questions on charts, by relaxed accuracy",
    "gsm8k": "GSM8K test: 1,319 word problems, text only",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 for failed requests or a failed --check, 2 for any other error."""
    args = _parser().parse_args(argv)
    return exit_code(lambda: _run(args), "Run the same command again to resume.")


def _run(args: argparse.Namespace) -> int:
    from . import commands

    return commands.compare(args) if args.command == "compare" else commands.evaluate(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=command("accuracy"),
        description="Score a server on your own requests or on a benchmark, or compare two runs.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _TASKS.items():
        task = commands.add_parser(name, help=summary, description=summary)
        task.set_defaults(export=None, responses=None)
        _add_task_arguments(task, name)

    summary = "list the answers that differ between two runs, and judge the difference"
    compare = commands.add_parser("compare", help=summary, description=summary)
    compare.add_argument("a", type=Path, metavar="A", help="the baseline's results file")
    compare.add_argument("b", type=Path, metavar="B", help="the candidate's results file")
    add = compare.add_argument
    add("--floor", type=Path, metavar="FILE", help="for replays: a second run of A's server")
    add("--check", action="store_true", help="exit with 1 if B is worse, or too little is known")
    add("--same", action="store_true", help="like --check, and also if any answer changed")
    return parser


def _add_task_arguments(parser: argparse.ArgumentParser, task: str) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--port",
        type=partial(integer, most=65535),
        default=30000,
        help="on 127.0.0.1 (default: 30000)",
    )
    source.add_argument("--base-url", metavar="URL", help="a server elsewhere: http://HOST:PORT")
    add = partial(parser.add_argument, type=Path, metavar="FILE")
    if task == "replay":
        add("dataset_path", nargs="?", help="OpenAI chat requests: one a line, or a JSON list")
        summary = "also send 20 long requests about pictures, in which small faults show"
        parser.add_argument("--probes", action="store_true", help=summary)
    else:
        source.add_argument("--responses", type=Path, metavar="FILE", help="score saved responses")
        add("--dataset-path", metavar="PATH", help="a local copy: a folder, or one file")
    if task == "mmmu":
        add("--export", help="write MMMU's official answer format")
    add("--output", help="the results file, resumed if it exists (default: results/TASK-N.jsonl)")
    add = partial(parser.add_argument, type=integer, metavar="N")
    add("--limit", help="ask N questions, spread over the subjects")
    add("--concurrency", default=16, help="(default: 16)")
    add("--max-tokens", default=2048, help="(default: 2048)")
    add("--retries", type=partial(integer, least=0), default=4, help="per request (default: 4)")
    add("--timeout", default=600, metavar="SECONDS", help="per try (default: 600)")
    add("--model", type=str, metavar="NAME", help="needed only if the server lists several")
    summary = "more fields for each request, such as chat_template_kwargs"
    add("--extra-body", type=_json_object, default={}, metavar="JSON", help=summary)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    if taken := sorted(value.keys() & {"model", "messages", "max_tokens", "stream"}):
        raise argparse.ArgumentTypeError(f"cannot set {', '.join(taken)}")
    return value
