"""Asking a server: failures, retries and resuming."""

import json
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from bench.accuracy import client, runner
from tests.bench import accuracy_data as data
from tests.bench.accuracy_stubs import HANG_UP, Chat, accuracy, completion, saved, serve

VERSION_1 = "accuracy_results_v1.jsonl"


def solve(prompt):
    return completion(f"Answer: {number(prompt) * 1000}")


def number(prompt):
    return int(prompt.split(".")[0].split()[1])


@pytest.fixture
def chat(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_BACKOFF", 0)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    chat = Chat()
    chat.answer, chat.output = solve, tmp_path / "out.jsonl"
    with serve(chat) as chat.port:
        chat.args = ["gsm8k", "--port", chat.port, "--dataset-path", data.write_gsm8k(tmp_path)]
        chat.run = lambda *args: accuracy(*chat.args, "--output", chat.output, *args)
        yield chat


def test_mmmu_is_scored_by_subject_and_exported(chat, tmp_path):
    open_question = data.mmmu_row("Math", 2, question_type="open", options="[]", answer="0.5")
    data.write_mmmu(tmp_path, Math=[data.mmmu_row("Math"), open_question])
    replies = {"Math 2": "Answer: 1/2", "Math 1": "Answer: A", "Art 1": "Hard to say."}
    chat.answer = lambda prompt: completion(replies.get(prompt.split(":")[0], "Answer: B"))
    result = accuracy("mmmu", *chat.args[1:], "--export", "official.json")
    assert (result.code, result.last) == (0, "correct: 29/31")
    assert "|Math|2|0|1|50.0|" in result.out.replace(" ", "")
    assert "unparsed, scored as wrong: 1 (validation_Art_1)" in result.out
    assert "31/31" in result.err  # The progress bar.
    exported = json.loads(Path("official.json").read_text())
    assert [exported[f"validation_{id_}"] for id_ in ("Art_1", "Math_1", "Math_2")] == [
        "",
        "A",
        "0.5",
    ]
    assert len(exported) == 31
    assert accuracy("mmmu", "--responses", "results/mmmu-1.jsonl").last == result.last


def test_the_request_is_greedy_and_takes_the_flags(chat):
    chat.run("--limit", 1, "--max-tokens", 7, "--extra-body", '{"seed": 3}')
    (body,) = chat.bodies
    del body["messages"]
    assert body == {"model": "tiny", "temperature": 0, "max_tokens": 7, "seed": 3}


def test_requests_overlap_up_to_the_concurrency(chat):
    barrier, inside = threading.Barrier(2, timeout=20), threading.Semaphore(2)

    def answer(prompt):
        assert inside.acquire(blocking=False)
        barrier.wait()
        inside.release()
        return solve(prompt)

    chat.answer = answer
    assert chat.run("--concurrency", 2, "--retries", 0).last == "correct: 4/4"


def test_passing_failures_are_retried(chat):
    failures = [(503, b""), (429, b""), HANG_UP, (500, b"")]
    chat.answer = lambda prompt: failures.pop() if failures else solve(prompt)
    result = chat.run("--limit", 1)
    assert (result.code, result.last, len(chat.bodies)) == (0, "correct: 1/1", 5)


@pytest.mark.parametrize(
    ("reply", "cause", "tries"),
    [
        ((500, b"Answer: 2000"), "HTTP 500", 3),
        ((400, {"message": "too long"}), "too long", 1),
        ((200, b"Answer: 2000"), "not a chat completion", 1),
        (completion("Answer: 2000", "abort"), "gave up", 1),
        (HANG_UP, "closed connection", 3),
    ],
)
def test_a_failed_request_is_no_answer_and_is_asked_again(chat, reply, cause, tries):
    chat.answer = lambda prompt: reply if number(prompt) == 2 else solve(prompt)
    result = chat.run("--retries", 2)
    assert (result.code, result.last, len(chat.bodies)) == (1, "correct: 3/3", 3 + tries)
    assert cause in result.out
    assert accuracy("gsm8k", "--responses", chat.output).code == 1

    chat.answer, chat.bodies = solve, []
    result = chat.run()
    assert (result.code, result.last, len(chat.bodies)) == (0, "correct: 4/4", 1)


def test_a_request_that_hangs_times_out(chat):
    done = threading.Event()
    chat.answer = lambda prompt: done.wait(20) and HANG_UP
    result = chat.run("--limit", 1, "--timeout", 1, "--retries", 0)
    done.set()
    assert result.code == 1
    assert "timed out" in result.out


def test_a_model_that_only_thought_is_unparsed_not_failed(chat):
    chat.answer = lambda prompt: completion(None, "length")
    result = chat.run("--limit", 1)
    assert (result.code, result.last) == (0, "correct: 0/1")
    assert "cut off by --max-tokens: 1" in result.out


def test_a_run_of_failures_stops_early_but_cannot_block_the_rest(chat, monkeypatch):
    monkeypatch.setattr(runner, "MAX_FAILURES_IN_A_ROW", 2)
    chat.answer = lambda prompt: (400, b"no") if number(prompt) < 2 else solve(prompt)
    assert "2 requests failed in a row" in chat.run("--concurrency", 1).err
    assert len(chat.bodies) == 2
    assert chat.run("--concurrency", 1).last == "correct: 2/2"


def test_a_server_that_dies_loses_nothing(chat):
    def answer(prompt):
        chat.dead = number(prompt) == 2
        return HANG_UP if chat.dead else solve(prompt)

    chat.answer = answer
    result = chat.run("--concurrency", 1)
    assert (result.code, result.out) == (2, "")
    assert f"no server answers at http://127.0.0.1:{chat.port}" in result.err
    assert f"saved in {chat.output}" in result.err and len(saved(chat.output)) == 2

    chat.answer, chat.dead, chat.bodies = solve, False, []
    assert (chat.run().last, len(chat.bodies)) == ("correct: 4/4", 2)


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_run_resumes(chat, stop, code):
    waiting, done = threading.Event(), threading.Event()

    def answer(prompt):
        if number(prompt) < 3:
            return solve(prompt)
        waiting.set()
        done.wait(60)
        return HANG_UP

    chat.answer = answer
    args = [*chat.args, "--output", chat.output, "--concurrency", 1]
    with subprocess.Popen(
        [sys.executable, "-m", "bench.accuracy", *map(str, args)],
        cwd=Path(__file__).parents[2],
        # A shell's background job would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert waiting.wait(60)
            assert "another run is writing" in chat.run().err
            process.send_signal(stop)
            assert process.wait(20) == code
        finally:
            done.set()
            process.kill()
    assert len(saved(chat.output)) == 3

    chat.answer, chat.bodies = solve, []
    assert (chat.run().last, len(chat.bodies)) == ("correct: 4/4", 1)


@pytest.mark.parametrize(("cut", "asked"), [(1, 1), (30, 2)])
def test_a_torn_last_line_costs_at_most_its_own_response(chat, cut, asked):
    chat.run("--limit", 3)
    chat.output.write_bytes(chat.output.read_bytes()[:-cut])
    chat.bodies = []
    assert (chat.run().last, len(chat.bodies)) == ("correct: 4/4", asked)
    assert len(saved(chat.output)) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda chat: chat.models.__setitem__(0, "big"), "model was 'tiny', now 'big'"),
        (
            lambda chat: setattr(chat, "server_info", {"mm_resident": {"backend": "torch"}}),
            "mm_resident was False, now True",
        ),
        (lambda chat: edit(chat, b'sha256": "', b'sha256": "0'), "a different prompt"),
        (lambda chat: edit(chat, b'"id"', b"\0\0"), "line 2: damaged JSON"),
        (lambda chat: edit(chat, b"\n", b"\n" + b"[" * 100_000), "line 2: the JSON is nested"),
        (lambda chat: chat.output.write_text("my notes"), "line 1: damaged JSON"),
        (lambda chat: chat.output.write_text(chat.output.read_text(), "utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_resumed_is_left_as_it_is(chat, change, message):
    chat.run("--limit", 2)
    change(chat)
    before = chat.output.read_bytes()
    result = chat.run()
    assert result.code == 2
    assert message in result.err
    assert chat.output.read_bytes() == before


def sglang(
    version="0.5.23",
    flags="--tp 2 --port 1 --api-key hunter2",
    ours="0.2.0",
    moe=False,
    mixed=False,
):
    mm_resident = {"version": ours, "switches": {"SGLANG_MM_RESIDENT_MOE": moe}}
    mm_resident["mixed"] = {"enabled": mixed}
    return {"version": version, "launch_command": flags, "mm_resident": mm_resident}


@pytest.mark.parametrize(
    ("info", "message"),
    [
        (sglang(version="1.0.1"), "(SGLang was '0.5.23', now '1.0.1')"),
        (sglang(ours="0.3.0"), "(sglang-mm-resident was '0.2.0', now '0.3.0')"),
        (sglang(moe=True), "(SGLANG_MM_RESIDENT_MOE was False, now True)"),
        (sglang(mixed=True), "(mixed was absent, now 'on')"),
        (sglang(flags="--tp 4"), "(--tp was '2', now '4')"),
        (sglang(flags="--enable-lora --tp 2"), "(--enable-lora was absent, now 'on')"),
    ],
)
@pytest.mark.parametrize("saved_before", [2, 4])
def test_another_server_cannot_add_to_a_file_or_reuse_its_score(chat, info, message, saved_before):
    chat.server_info = sglang()
    chat.run("--limit", saved_before)
    before, chat.server_info = chat.output.read_bytes(), info
    result = chat.run()
    assert (result.code, result.out, chat.output.read_bytes()) == (2, "", before)
    assert message in result.err


def test_the_same_server_resumes_on_another_port_and_no_secret_is_saved(chat):
    loader = '--model-loader-extra-config {"secret": "hunter2"}'
    chat.server_info = sglang(flags=f"--tp 2 --port 1 --api-key hunter2 {loader}")
    chat.run("--limit", 2)
    chat.server_info = sglang(flags=f"{loader} --port 2 --tp=2 --log-level debug")
    assert (chat.run().last, len(chat.bodies)) == ("correct: 4/4", 4)
    assert "hunter2" not in chat.output.read_text()


def test_version_1_resumes_with_a_warning(chat):
    chat.server_info = sglang()
    chat.run("--limit", 2)
    header = json.loads(Path(__file__).with_name(VERSION_1).read_text().partition("\n")[0])
    old = json.dumps(header | {"task": "gsm8k"}) + "\n" + chat.output.read_text().partition("\n")[2]
    chat.output.write_text(old)
    result = chat.run()
    assert (result.last, len(chat.bodies)) == ("correct: 4/4", 4)
    assert "does not record its server" in result.err
    assert chat.output.read_text().startswith(old)


def test_version_2_resumes_though_it_does_not_say_what_was_on(chat):
    released = Path(__file__).with_name("accuracy_results_v2.jsonl").read_text()
    chat.output.write_text(released)
    chat.server_info = sglang("1.0.1", "--model-path tiny --tp 2", "0.1.0", mixed=True)
    header = json.loads(released.partition("\n")[0])
    chat.server_info["mm_resident"]["switches"] = header["server"]["switches"]
    assert (chat.run().last, len(chat.bodies)) == ("correct: 2/4", 1)
    assert chat.output.read_text().startswith(released)


def edit(chat, old, new):
    chat.output.write_bytes(chat.output.read_bytes().replace(old, new, 1))


def test_the_default_file_resumes_an_unfinished_run_but_not_a_finished_one(chat):
    for args in (["--limit", 2], [], []):
        accuracy(*chat.args, *args)
    assert len(chat.bodies) == 2 + 2 + 4
    assert sorted(p.name for p in Path("results").iterdir()) == ["gsm8k-1.jsonl", "gsm8k-2.jsonl"]


def test_a_port_with_no_listener(chat):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        result = chat.run("--port", port)
    assert result.code == 2
    assert f"no server answers at http://127.0.0.1:{port}" in result.err
    assert not chat.output.exists()


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((200, b"<html>"), "HTTP 200, '<html>'"),
        ((404, {"detail": "Not Found"}), "not a ready, OpenAI-compatible server"),
        ((503, b"loading"), "HTTP 503, 'loading'"),
    ],
)
def test_a_port_with_something_else(chat, reply, message):
    with serve(lambda request: reply) as port:
        assert message in chat.run("--port", port).err


def test_a_server_with_a_key_and_several_models(chat, monkeypatch):
    chat.key, chat.models = "test-key", ["tiny", "big"]
    args = ["gsm8k", "--base-url", f"http://127.0.0.1:{chat.port}/v1/", *chat.args[3:]]
    assert "set OPENAI_API_KEY" in accuracy(*args).err
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    assert "--model must name one of" in accuracy(*args).err
    assert accuracy(*args, "--model", "big").last == "correct: 4/4"
    assert {body["model"] for body in chat.bodies} == {"big"}
