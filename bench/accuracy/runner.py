"""Asks the questions that have no saved response, and saves each response as it arrives."""

import queue
import threading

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
    with tqdm(total=len(questions), initial=saved, desc=writer.header.task, unit="q") as bar:
        workers = _Workers(client, writer, bar, pending)
        workers.run(concurrency)
    if isinstance(workers.fatal, BenchError | OSError):
        saved = sum(record.response is not None for record in writer.records.values())
        raise BenchError(
            f"{workers.fatal}\n{saved} responses are saved in {writer.path}. "
            "Run the same command again to resume."
        )
    if workers.fatal:
        raise workers.fatal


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


class _Workers:
    def __init__(self, client: Client, writer: Writer, bar: tqdm, pending: list[Question]) -> None:
        self.fatal: BaseException | None = None
        self._client, self._writer, self._bar = client, writer, bar
        self._lock = threading.Lock()
        self._failed = self._failed_in_a_row = 0
        self._pending: queue.SimpleQueue[Question] = queue.SimpleQueue()
        for question in pending:
            self._pending.put(question)

    def run(self, concurrency: int) -> None:
        # Daemon threads, because an executor would make Ctrl-C wait for every open request.
        count = min(concurrency, self._pending.qsize())
        threads = [threading.Thread(target=self._work, daemon=True) for _ in range(count)]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except KeyboardInterrupt as interrupt:
            self.fatal = interrupt

    def _work(self) -> None:
        try:
            while not self.fatal:
                self._ask(self._pending.get_nowait())
        except queue.Empty:
            pass
        except Exception as error:
            self.fatal = self.fatal or error

    def _ask(self, question: Question) -> None:
        try:
            found = self._client.ask(question.body(), self._writer.header)
        except RequestFailed as failure:
            found = {"error": str(failure)}
        found["prompt_sha256"] = question.prompt_sha256
        record = question.record.model_copy(update=found)
        self._writer.append(record)
        with self._lock:
            self._bar.update()
            if record.error is None:
                self._failed_in_a_row = 0
                return
            self._failed += 1
            self._failed_in_a_row += 1
            self._bar.set_postfix(failed=self._failed)
            if self._failed_in_a_row >= MAX_FAILURES_IN_A_ROW and not self._pending.empty():
                raise BenchError(
                    f"{self._failed_in_a_row} requests failed in a row, the last with: "
                    f"{record.error}"
                )
