"""Runs the other commands in turn, and writes their output to one Markdown file to send us."""

import argparse
import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from . import inputs
from .errors import BenchError, exit_code, note, tail, unwind_on_signals
from .harness.server import serve
from .harness.shapes import is_weightless
from .options import integer, next_free
from .serving import machine, results_file
from .serving.cli import check_server_flags
from .serving.plan import server_flags
from .serving.presets import DEFAULT, PRESETS

PARTS = ("tests", "kernels", "host-cost", "serving", "accuracy")
DONE, FAILED, NOT_RUN = "done", "**failed**", "not run"
_RECORD = "steps.json"  # what a later run needs, to carry on with this report
_TESTS = (
    "-q",
    "--tb=short",
    "--disable-warnings",
    "-nauto",
    "--maxprocesses=8",
    "--dist=loadgroup",
)
_QUICK = {"only": ["serving"], "num_prompts": 64}
# Small caches let both servers fit on one GPU, and few graphs let them start soon.
_SHARING = (
    *("--side-by-side", "--mem-fraction-static", "0.97", "--max-total-tokens", "52000"),
    *("--max-running-requests", "32", "--max-mamba-cache-size", "170"),
)


class Step(NamedTuple):
    title: str
    words: Sequence[object]  # after `python -m`
    server: contextlib.AbstractContextManager | None = None  # the command gets its --port


def plan(args: argparse.Namespace) -> Iterator[Step]:
    def given(**options: object) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value]

    flags = server_flags([args.preset], args.server_flags)
    if "tests" in args.only:
        yield Step("Tests", ("pytest", *_TESTS, "-m", "gpu or on_device"))
    if "kernels" in args.only:
        yield Step("Kernels against their peers", ["bench.kernels"])
    size = f":num-prompts={args.num_prompts}" if args.num_prompts else ""
    # The host's cost shows most in a lone stream.
    loads = {"serving": f"{args.preset}{size}", "host-cost": "single:name=host-cost"}
    if parts := [part for part in loads if part in args.only]:
        words = given(model_path=args.model_path, rounds=args.rounds)
        words += given(dataset_path="serving" in parts and args.sharegpt_path)
        words += given(output=args.output / f"{'-'.join(parts)}.json")
        words += ["--preset", *(loads[part] for part in parts), *_SHARING * args.quick]
        yield Step(f"Speed: {' and '.join(parts)}", ("bench.serving", *words, *flags))
    if "accuracy" in args.only and is_weightless(args.server_flags) and not args.dataset_path:
        note("Accuracy is left out, as dummy weights give noise. --dataset-path runs it anyway.")
    elif "accuracy" in args.only:
        words = given(dataset_path=args.dataset_path, limit=args.limit, max_tokens=args.max_tokens)
        files = {name: args.output / f"{args.task}-{name}.jsonl" for name in ("stock", "ours")}
        for name, file in files.items():
            command = ("bench.accuracy", args.task, *words, "--output", file)
            yield Step(
                f"Accuracy: {name}", command, serve(args.model_path, flags, stock=name == "stock")
            )
        yield Step("Accuracy: ours against stock", ("bench.accuracy", "compare", *files.values()))


def output_of(step: Step) -> str:
    """The command and what it printed. Raises with them, and its last progress, if it fails."""
    with contextlib.ExitStack() as stack:
        port = ["--port", stack.enter_context(step.server).port] if step.server else []
        words, progress = ["-m", *map(str, [*step.words, *port])], []
        out = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
        child = subprocess.Popen(
            [sys.executable, *words],
            env={"TQDM_MININTERVAL": "15", **os.environ},  # each redraw becomes a line
            stdout=out,
            stderr=subprocess.PIPE,
            errors="replace",
        )
        stack.callback(child.communicate)
        stack.callback(child.terminate)  # Not kill: it has servers to stop.
        for line in child.stderr or ():
            progress.append(line)
            note(f"    {line.rstrip()}")
        code = child.wait()
        out.seek(0)
        shown, output = f"$ {shlex.join(['python', *words])}", out.read().strip()
    if code:
        endings = (tail(output, 60), tail("".join(progress), 60), f"exit code {code}")
        raise BenchError("\n".join(filter(None, (shown, *endings))))
    return f"{shown}\n{output}"


def run(steps: Sequence[Step], facts: dict[str, str], folder: Path) -> int:
    """Repeats no step that an earlier run in `folder` did. Returns how many have failed."""
    record, report = folder / _RECORD, {}
    if record.exists():
        earlier = inputs.document(record, "is damaged")
        results_file.require_same(folder, earlier["facts"], facts)
        report = earlier["steps"]
    due = [step for step in steps if report.get(step.title, [NOT_RUN])[0] != DONE]
    report |= {step.title: (NOT_RUN, "") for step in due}
    for number, step in enumerate(due, start=1):
        note(f"Step {number} of {len(due)}: {step.title}")
        report[step.title] = "interrupted", ""
        try:
            report[step.title] = DONE, output_of(step)
        except Exception as error:  # The steps take hours; one must not cost the rest.
            report[step.title] = FAILED, str(error) or repr(error)
            note(f"    Failed: {tail(str(error), 1)}")
        finally:
            record.write_text(json.dumps({"facts": facts, "steps": report}), encoding="utf-8")
            (folder / "report.md").write_text(_render(report, facts), encoding="utf-8")
    return sum(outcome == FAILED for outcome, _ in report.values())


def _render(report: dict[str, tuple[str, str]], facts: dict[str, str]) -> str:
    parts = ["# GPU report of sglang-mm-resident"]
    if facts["gpu"] == machine.NO_GPU:
        parts.append("**This machine has no GPU. Nothing below is a GPU measurement.**")
    outcomes = [(title, outcome) for title, (outcome, _) in report.items()]
    parts.append(tabulate(outcomes, ["Step", "Outcome"], "github"))
    parts.append("\n".join(f"- {name}: {value}" for name, value in facts.items()))
    parts += [
        f"## {title}\n\n````text\n{text}\n````" for title, (_, text) in report.items() if text
    ]
    return "\n\n".join(parts) + "\n"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu_report",
        description=__doc__,
        epilog="Any other flag goes to every server, as it would to SGLang's launcher.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model-path", required=True, metavar="MODEL")
    add("--only", nargs="+", choices=PARTS, help="(default: all)")
    add("--quick", action="store_true", help="a short throughput run, both servers up at once")
    add("--output", type=Path, metavar="DIR", help="resumed if it holds a report")
    add = parser.add_argument_group("throughput, as in bench.serving").add_argument
    add("--preset", choices=[name for name in PRESETS if name != "replay"])
    add("--rounds", type=integer, metavar="N")
    add("--num-prompts", type=integer, metavar="N")
    add("--sharegpt-path", type=Path, metavar="FILE", help="a local ShareGPT file")
    add = parser.add_argument_group("accuracy, as in bench.accuracy").add_argument
    add("--task", choices=("mmmu", "chartqa", "gsm8k"), help="(default: mmmu; gsm8k for sharegpt)")
    add("--dataset-path", type=Path, metavar="DIR", help="a local copy of the task's data set")
    add("--limit", type=integer, metavar="N")
    add("--max-tokens", type=integer, metavar="N")
    args, flags = parser.parse_known_args(argv)
    check_server_flags(parser, flags)
    args.server_flags = flags
    for name, value in (_QUICK if args.quick else {"only": PARTS}).items():
        setattr(args, name, getattr(args, name) or value)
    args.task = args.task or ("gsm8k" if args.preset == "sharegpt" else "mmmu")
    args.output = args.output or next_free("gpu-report")
    # Both comparisons would resume files of unknown origin, and pass them off as new.
    if any(args.output.glob("*")) and not (args.output / _RECORD).exists():
        parser.error(f"--output must be a new or empty folder, or hold a report's {_RECORD}")
    return args


def _report(args: argparse.Namespace) -> int:
    os.environ.pop("TRITON_INTERPRET", None)  # The tests set it again where there is no GPU.
    args.output.mkdir(parents=True, exist_ok=True)
    commit = subprocess.getoutput("git describe --always --dirty 2>/dev/null") or "unknown"
    facts = machine.describe() | {"commit": commit}
    no_gpu = facts["gpu"] == machine.NO_GPU
    args.preset = args.preset or ("cpu" if no_gpu else "short" if args.quick else DEFAULT)
    settings = {k: v for k, v in vars(args).items() if v and k not in ("only", "output")}
    facts |= {name.replace("_", " "): str(value) for name, value in settings.items()}
    if not (steps := list(plan(args))):
        raise BenchError("no step is left to run")
    failed = run(steps, facts, args.output)
    print(f"Report: {args.output / 'report.md'} (failed steps: {failed})")
    return bool(failed)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    return exit_code(lambda: _report(args), f"Resume with --output {args.output}")


if __name__ == "__main__":
    unwind_on_signals()
    sys.exit(main())
