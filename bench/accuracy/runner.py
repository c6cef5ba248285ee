"""Asks the questions that have no saved response, and saves each response as it arrives."""

from multiprocessing.pool import ThreadPool

from tqdm import tqdm

from ..errors import BenchError, note
from .client import Client, RequestFailed
from .results import Writer
from .tasks import Question

MAX_FAILURES_IN_A_ROW = 32


def collect(client: Client, questions: list[Question], writer: Writer, concurrency: int) -> None:
    pending = _pending(questions, writer)
    saved = len(questions) - len(pending)
    note(f"Results file: {writer.path} ({saved} of {len(questions)} responses already saved)")
    failures: list[str] = []  # since the last response
    stops: list[BaseException] = []

    def ask(question: Question) -> None:
        if len(latest := failures.copy()) >= MAX_FAILURES_IN_A_ROW:
            raise BenchError(f"{len(latest)} requests failed in a row, the last with: {latest[-1]}")
        try:
            found = client.ask(question.body(), writer.header)
            failures.clear()
        except RequestFailed as failure:
            found = {"error": str(failure)}
            failures.append(str(failure))
        found["prompt_sha256"] = question.prompt_sha256
        writer.append(question.record.model_copy(update=found))
        bar.update()

    def ask_unless_stopped(question: Question) -> None:
        try:
            if not stops:
                ask(question)
        except Exception as error:
            stops.append(error)

    # Its threads are daemons. An executor would make Ctrl-C wait for every open request.
    pool = ThreadPool(min(concurrency, len(questions)))
    with pool, tqdm(total=len(questions), initial=saved, desc=writer.header.task, unit="q") as bar:
        pool.map(ask_unless_stopped, pending, chunksize=1)
    if stops:
        note(f"The responses are saved in {writer.path}. Run the same command again to resume.")
        raise stops[0]


def _pending(questions: list[Question], writer: Writer) -> list[Question]:
    new, failed = [], []
    for question in questions:
        saved = writer.records.get(question.id)
        if saved is None:
            new.append(question)
        elif saved.response is None:
            failed.append(question)
        elif (saved.prompt_sha256, saved.keys) != (question.prompt_sha256, question.record.keys):
            raise BenchError(
                f"{question.id} in {writer.path} answers a different prompt or key: "
                "the data set or the instruction changed. Choose another --output."
            )
    # Failed ones go last, so that a few that always fail cannot stop every attempt early.
    return new + failed
