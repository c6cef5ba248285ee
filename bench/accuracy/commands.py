"""What each command does."""

import json
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from ..errors import BenchError, note
from . import exercised, results
from .compare import Comparison
from .records import Header, Record
from .scoring import Score
from .tasks import TASKS, Question, replay


def evaluate(args: Namespace) -> int:
    score = Score(TASKS.get(args.command), _recorded(args) if args.responses else _collected(args))
    if args.export:
        _export(score, args.export)
    print(score.report())
    return 1 if score.failed else 0


def compare(args: Namespace) -> int:
    floor = results.read(args.floor) if args.floor else None
    comparison = Comparison(results.read(args.a), results.read(args.b), floor, args.same)
    print(comparison.report())
    return 1 if (args.check or args.same) and (comparison.faults or comparison.doubts) else 0


def _recorded(args: Namespace) -> list[Record]:
    for flag in ("output", "limit", "dataset_path"):
        if getattr(args, flag):
            raise BenchError(f"--{flag.replace('_', '-')} has no effect with --responses")
    _protect(args.responses, args.export)
    run = results.read(args.responses)
    if run.task != args.command:
        raise BenchError(f"{run.path} holds responses to {run.task}, not {args.command}")
    return list(run.records.values())


def _collected(args: Namespace) -> list[Record]:
    # Scoring and comparing need no HTTP library.
    from .client import Client
    from .runner import collect

    url = args.base_url or f"http://127.0.0.1:{args.port}"
    client = Client(url, args.retries, args.timeout)
    model = client.choose_model(args.model)
    before, server = client.describe()
    header = Header(
        task=args.command,
        model=model,
        mm_resident=bool(before),
        server=server,
        max_tokens=args.max_tokens,
        extra_body=args.extra_body,
    )
    if args.command in TASKS:
        questions = TASKS[args.command].load(args.dataset_path, args.limit)
    else:
        questions = replay.load(args.dataset_path, args.limit, args.probes)
    path = args.output or _default_output(header, questions)
    _protect(path, args.export)
    with closing(results.Writer(path, header)) as writer:
        collect(client, questions, writer, args.concurrency)
        after = before and client.describe()[0]
        if after and (growth := exercised.growth(before, after)):
            writer.append_exercised(growth)
            note("\n".join(exercised.describe(growth, server.features or [])))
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
    note(f"Exported {len(answers)} of {TASKS['mmmu'].size} answers to {path}")
