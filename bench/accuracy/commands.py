"""What each command does."""

import json
import os
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from ..errors import BenchError, note
from . import results
from .compare import Comparison
from .records import Header, Record
from .scoring import Score
from .tasks import TASKS, Question, Task


def evaluate(args: Namespace) -> int:
    task = TASKS[args.command]
    records = _recorded(task, args) if args.responses else _collected(task, args)
    score = Score(task, records)
    if args.export:
        _export(score, args.export)
    print(score.report())
    return 1 if score.failed else 0


def compare(args: Namespace) -> int:
    comparison = Comparison(results.read(args.a), results.read(args.b))
    print(comparison.report())
    return 1 if args.check and (comparison.b_is_worse or comparison.doubts) else 0


def _recorded(task: Task, args: Namespace) -> list[Record]:
    for flag in ("output", "limit", "dataset_path"):
        if getattr(args, flag):
            raise BenchError(f"--{flag.replace('_', '-')} has no effect with --responses")
    _protect(args.responses, args.export)
    run = results.read(args.responses)
    if run.task != task.name:
        raise BenchError(f"{run.path} holds responses to {run.task}, not {task.name}")
    return list(run.records.values())


def _collected(task: Task, args: Namespace) -> list[Record]:
    # Scoring and comparing need no HTTP library.
    from .client import Client
    from .runner import collect

    url = args.base_url or f"http://127.0.0.1:{args.port}"
    client = Client(
        url, os.environ.get("OPENAI_API_KEY"), retries=args.retries, timeout=args.timeout
    )
    model = client.choose_model(args.model)
    mm_resident, server = client.describe()
    header = Header(
        task=task.name,
        model=model,
        mm_resident=mm_resident,
        server=server,
        max_tokens=args.max_tokens,
        extra_body=args.extra_body,
    )
    questions = task.load(args.dataset_path, args.limit)
    path = args.output or _default_output(header, questions)
    _protect(path, args.export)
    with closing(results.Writer(path, header)) as writer:
        collect(client, questions, writer, args.concurrency)
        return [writer.records[question.id] for question in questions]


def _default_output(header: Header, questions: list[Question]) -> Path:
    """The latest run if it is this one, unfinished; else a new file.

    Two servers are often tried in turn on one port, so a finished run is never reused unasked.
    """
    folder, prefix = Path("results"), f"{header.task}-"
    suffixes = (path.stem.removeprefix(prefix) for path in folder.glob(f"{prefix}*.jsonl"))
    last = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
    latest = folder / f"{prefix}{last}.jsonl"
    if latest.exists() and results.is_unfinished(latest, header, [q.id for q in questions]):
        return latest
    return folder / f"{prefix}{last + 1}.jsonl"


def _protect(responses: Path, export: Path | None) -> None:
    if export and export.resolve() == responses.resolve():
        raise BenchError(f"--export would overwrite the responses in {responses}")


def _export(score: Score, path: Path) -> None:
    answers = {id_: result.answer or "" for id_, result in score.marks.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(answers, indent=2) + "\n", encoding="utf-8")
    note(f"Exported {len(answers)} of {score.task.size} answers to {path}")
