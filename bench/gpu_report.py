"""Runs every check and measurement that needs a GPU, and writes one Markdown file to send us."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from tabulate import tabulate

from .errors import BenchError, note, tail
from .harness.server import serve
from .harness.shapes import is_weightless
from .harness.signals import unwind_on_signals
from .serving import json_file, machine, results_file, table
from .serving.cli import check_server_flags
from .serving.plan import server_flags
from .serving.presets import DEFAULT, PRESETS
from .serving.specs import positive

ROOT = Path(__file__).parents[1]
PARTS = ("tests", "kernels", "host-cost", "serving", "accuracy")
_RECORD = "steps.json"  # what a later run needs, to carry on with this report
_QUICK = {"only": ["serving"], "rounds": 2, "num_prompts": 64}
# Small caches let both servers fit on one GPU, and few graphs let them start soon.
_SHARING = (
    *("--side-by-side", "--mem-fraction-static", "0.97", "--max-total-tokens", "52000"),
    *("--max-running-requests", "32", "--max-mamba-cache-size", "170"),
)
_NO_WEIGHTS = "Dummy weights give meaningless answers. With --dataset-path, it runs all the same."


@dataclass
class Step:
    title: str
    action: Callable[[], str]
    outcome: str = "not run"
    text: str = ""


def python(*arguments: object, markdown: bool = False) -> str:
    """Run Python. Returns the command and its output for the report, or raises with them."""
    words = [str(argument) for argument in arguments]
    shown = shlex.join(["python", *words])
    with tempfile.TemporaryFile("w+", errors="replace") as out:
        child = subprocess.Popen(
            [sys.executable, *words],
            env={"TQDM_MININTERVAL": "15", **os.environ},  # each redraw becomes a line
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        progress = []
        try:
            for line in child.stderr or ():
                progress.append(line)
                note(f"    {line.rstrip()}")
            child.wait()
        finally:
            child.terminate()  # Not kill: it has servers to stop.
            child.communicate()
        out.seek(0)
        output = out.read().strip()
    if child.returncode:
        endings = (tail(output, 60), tail("".join(progress), 60), f"exit code {child.returncode}")
        raise BenchError("\n".join([f"$ {shown}", *filter(None, endings)]))
    return f"{_fenced(f'$ {shown}')}\n\n{output}" if markdown else _fenced(f"$ {shown}\n{output}")


def plan(args: argparse.Namespace, device: str) -> Iterator[Step]:
    if "tests" in args.only:
        pytest = partial(python, "-m", "pytest", "-q", "--tb=short", "-ra", "--disable-warnings")
        tests = Path(os.path.relpath(ROOT / "tests"))
        where = "on the GPU" if device == "cuda" else "on the CPU"
        yield Step(f"Kernel tests, {where}", partial(pytest, tests / "kernels", "-m", "not gpu"))
        yield Step(f"SGLang's layers, {where}", partial(pytest, tests / "srt", "-m", "not gpu"))
        yield Step(f"SGLang's scheduler, {where}", partial(pytest, tests / "scheduler"))
        if device == "cuda":
            yield Step("Tests that need a GPU", partial(pytest, tests, "-m", "gpu"))
    if "kernels" in args.only:
        yield Step("Kernels against their peers", partial(python, "-m", "bench.kernels"))
    if "host-cost" in args.only:
        yield Step("Host cost of a step", partial(python, "-m", "bench.host_cost"))
    if "serving" in args.only:
        yield Step("Throughput: ours against stock", partial(_serving, args))
    if "accuracy" in args.only and is_weightless(args.server_flags) and not args.dataset_path:
        yield Step("Accuracy", str, "skipped", _NO_WEIGHTS)
    elif "accuracy" in args.only:
        for name in ("stock", "ours"):
            yield Step(f"Accuracy: {name}", partial(_accuracy, args, name))
        files = _answers(args, "stock"), _answers(args, "ours")
        compare = partial(python, "-m", "bench.accuracy", "compare", *files)
        yield Step("Accuracy: ours against stock", compare)


def _serving(args: argparse.Namespace) -> str:
    return python(
        *("-m", "bench.serving", "--model-path", args.model_path, "--preset", args.preset),
        *_given(rounds=args.rounds, num_prompts=args.num_prompts, dataset_path=args.sharegpt_path),
        *(_SHARING if args.quick else ()),
        *("--output", args.output / "serving-ours.json", *args.server_flags),
        markdown=True,
    )


def _accuracy(args: argparse.Namespace, name: str) -> str:
    flags = server_flags([args.preset], args.server_flags)
    with serve(args.model_path, flags, stock=name == "stock") as server:
        score = python(
            *("-m", "bench.accuracy", args.task, "--port", server.port),
            *_given(dataset_path=args.dataset_path, limit=args.limit, max_tokens=args.max_tokens),
            *("--output", _answers(args, name)),
        )
        if name == "stock":
            return score
        return f"{score}\n\nOur server's counters: {table.counters(server.counters())}"


def _answers(args: argparse.Namespace, name: str) -> Path:
    return args.output / f"{args.task}-{name}.jsonl"


def _given(**options: object) -> list[str]:
    pairs = ((f"--{name.replace('_', '-')}", value) for name, value in options.items() if value)
    return [str(word) for pair in pairs for word in pair]


def _fenced(text: str) -> str:
    return f"````text\n{text}\n````"


def run(steps: Sequence[Step], facts: Mapping[str, str], folder: Path) -> list[Step]:
    """Rewrites the report after each step, so that whatever has finished is in it.

    It keeps the steps of earlier runs in `folder`, and repeats none that was done.
    """
    record, report = folder / _RECORD, {}
    if record.exists():
        earlier = json_file.read_json(record, "is damaged")
        results_file.require_same(folder, earlier["facts"], facts)
        report = {title: Step(title, str, *state) for title, state in earlier["steps"].items()}
    done = {title for title, step in report.items() if step.outcome == "done"}
    report |= {step.title: step for step in steps if step.title not in done}

    def save() -> None:
        states = {title: (step.outcome, step.text) for title, step in report.items()}
        record.write_text(json.dumps({"facts": facts, "steps": states}), encoding="utf-8")
        (folder / "report.md").write_text(render([*report.values()], facts), encoding="utf-8")

    save()
    due = [step for step in steps if step.title not in done and step.outcome == "not run"]
    for number, step in enumerate(due, start=1):
        note(f"Step {number} of {len(due)}: {step.title}")
        step.outcome = "interrupted"
        try:
            step.text, step.outcome = step.action(), "done"
        except Exception as error:  # The steps take hours; one must not cost the rest.
            step.text, step.outcome = _fenced(str(error) or repr(error)), "**failed**"
            note(f"    Failed: {tail(str(error), 1)}")
        finally:
            save()
    return [*report.values()]


def render(steps: Sequence[Step], facts: Mapping[str, str]) -> str:
    parts = ["# GPU report of sglang-mm-resident"]
    if facts["gpu"] == machine.NO_GPU:
        parts.append("**This machine has no GPU. Nothing below is a GPU measurement.**")
    if facts["device"] != "cuda":
        parts.append("The tests marked `gpu` need an NVIDIA or AMD GPU, and were not run.")
    parts.append(tabulate([(s.title, s.outcome) for s in steps], ["Step", "Outcome"], "github"))
    parts.append(f"Last written on {datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC.")
    parts += [
        "## Hardware, versions and settings",
        "\n".join(f"- {k}: {v}" for k, v in facts.items()),
    ]
    parts += [f"## {step.title}\n\n{step.text}" for step in steps if step.text]
    return "\n\n".join(parts) + "\n"


def _commit() -> str:
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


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
    add(
        "--output",
        type=Path,
        metavar="DIR",
        help="resumed if it holds a report (default: results/gpu-report-N)",
    )
    add = parser.add_argument_group("throughput, as in bench.serving").add_argument
    add(
        "--preset",
        choices=[name for name in PRESETS if name != "replay"],
        help=f"(default: {DEFAULT}, or cpu where there is no GPU)",
    )
    add("--rounds", type=positive, metavar="N")
    add("--num-prompts", type=positive, metavar="N")
    add("--sharegpt-path", type=Path, metavar="FILE", help="a local ShareGPT file")
    add = parser.add_argument_group("accuracy, as in bench.accuracy").add_argument
    add("--task", choices=("mmmu", "chartqa", "gsm8k"), help="(default: mmmu; gsm8k for sharegpt)")
    add("--dataset-path", type=Path, metavar="DIR", help="a local copy of the task's data set")
    add("--limit", type=positive, metavar="N")
    add("--max-tokens", type=positive, metavar="N")
    args, flags = parser.parse_known_args(argv)
    check_server_flags(parser, flags)
    args.server_flags = flags
    for name, value in (_QUICK if args.quick else {"only": PARTS}).items():
        setattr(args, name, getattr(args, name) or value)
    args.task = args.task or ("gsm8k" if args.preset == "sharegpt" else "mmmu")
    args.output = args.output or results_file.next_free("gpu-report")
    # Both comparisons would resume files of unknown origin, and pass them off as new.
    used = args.output.exists() and (not args.output.is_dir() or any(args.output.iterdir()))
    if used and not (args.output / _RECORD).exists():
        parser.error(f"--output must be a new or empty folder, or hold a report's {_RECORD}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a step failed, 2 for an error, 130 when interrupted."""
    args = parse(argv)
    path = args.output / "report.md"
    os.environ.pop("TRITON_INTERPRET", None)  # The tests set it again where there is no GPU.
    try:
        args.output.mkdir(parents=True, exist_ok=True)
        facts = machine.describe() | {"commit": _commit()}
        if no_gpu := facts["gpu"] == machine.NO_GPU:
            note("This machine has no GPU: everything runs on the CPU, and the report says so.")
        args.preset = args.preset or ("cpu" if no_gpu else "short" if args.quick else DEFAULT)
        settings = {k: v for k, v in vars(args).items() if v and k not in ("only", "output")}
        facts |= {name.replace("_", " "): str(value) for name, value in settings.items()}
        steps = run(list(plan(args, facts["device"])), facts, args.output)
    except (BenchError, OSError) as error:
        note(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        note(f"Interrupted. The finished steps are in {path}. Resume with --output {args.output}")
        return 130
    failed = sum(step.outcome == "**failed**" for step in steps)
    print(f"Report: {path} ({failed} of {len(steps)} steps failed)")
    return 1 if failed else 0


if __name__ == "__main__":
    unwind_on_signals()
    sys.exit(main())
