"""Replaying a user's requests, and telling a rounding tie from a fault."""

import json

import pytest

from tests.bench.accuracy_stubs import Chat, accuracy, serve

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
SURE = {"a": -0.1, "b": -3.0, "c": -4.0}
TIED, TIED_OTHERWISE = {"a": -0.7, "b": -0.8}, {"b": -0.7, "a": -0.75}


def greedy(steps, logprobs=True):
    """SGLang's reply. Each step maps its likeliest tokens, which are letters, to log-probs."""
    text = "".join(max(step, key=step.get) for step in steps)
    tops = [[[p, ord(letter), letter] for letter, p in step.items()] for step in steps]
    choice = {"message": {"content": text}, "response_token_ids": list(map(ord, text))}
    return 200, {"choices": [choice | {"meta_info": {"output_top_logprobs": tops * logprobs}}]}


@pytest.fixture
def replay(tmp_path):
    def run(name, reply, lines=(HELLO,), *flags):
        (tmp_path / "requests").write_text("".join(json.dumps(line) + "\n" for line in lines))
        run.chat.answer, output = lambda prompt: reply, tmp_path / name
        arguments = ["--port", port, "--output", output, "--concurrency", 1, *flags]
        run.result = accuracy("replay", tmp_path / "requests", *arguments)
        return output

    run.chat = Chat()
    with serve(run.chat) as port:
        yield run


def test_a_line_is_sent_as_written_but_greedy_and_traced(replay):
    own = {"max_completion_tokens": 9, "stop": ["x"], "model": "tuned"}
    sampled = {"temperature": 1, "n": 4, "stream": True, "expected": "a"}
    replay("a", greedy([SURE]), [HELLO | own | sampled, HELLO])
    added = {"temperature": 0, "logprobs": True, "top_logprobs": 5}
    added |= {"return_token_ids": True, "return_meta_info": True}
    defaults = {"model": "tiny", "max_tokens": 2048}
    assert replay.chat.bodies == [HELLO | own | added, HELLO | defaults | added]


def test_an_expected_answer_must_match_exactly(replay):
    lines = [HELLO | {"expected": key} for key in ("1049", 1049, ["x", "1049"], "1000", "1049.0")]
    lines += [{"body": HELLO, "expected": "1049"}, HELLO]
    replay("a", greedy([{digit: 0} for digit in " 1049\n"]), lines)
    assert replay.result.out.splitlines() == ["replies: 7", "correct: 4/6"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (HELLO | {"expected": 1.5}, "put it in quotes"),
        (HELLO | {"expected": {"total": 1}}, "valid string"),
        (HELLO | {"Expected": "1"}, 'must be spelt "expected"'),
    ],
)
def test_an_unusable_expected_answer_is_named(replay, line, cause):
    replay("a", greedy([SURE]), [HELLO, line])
    assert (replay.result.code, replay.chat.bodies) == (2, [])
    assert "line 2" in replay.result.err and cause in replay.result.err


def test_a_rejected_line_is_named(replay):
    replay("a", (400, b"too long"))
    assert (replay.result.code, replay.result.last) == (1, "  1 (line 1): HTTP 400 too long")


@pytest.mark.parametrize(
    ("a", "b", "code", "row"),
    [
        ([SURE, SURE], [SURE, SURE], 0, "AandB:1/1(100.0%)"),
        ([SURE, TIED, SURE], [SURE, TIED_OTHERWISE, {"z": 0}], 0, "|line1|2|aaa|abz|0.100|0.000|"),
        ([SURE, TIED], [SURE, {"b": -0.1, "a": -2.6}], 1, "|line1|2|aa|ab|2.500|0.000|"),
        ([SURE], [{"|": -0.7, "a": -0.7}], 1, r"|line1|1|a|\||3.900|0.000|"),
        ([SURE, SURE], [SURE, TIED], 1, "|line1|-|aa|aa|-|0.600|"),
    ],
    ids=["same", "a tie", "a sure choice", "an unlikely token", "the same text, less surely"],
)
def test_check(replay, a, b, code, row):
    result = accuracy("compare", replay("a", greedy(a)), replay("b", greedy(b)), "--check")
    assert result.code == code
    assert row in result.out.replace(" ", "")


def test_a_server_against_itself_sets_the_floor(replay):
    def run(name, logprob):
        return replay(name, greedy([{"a": logprob}]))

    a, again, near, far = map(run, ("a", "again", "near", "far"), (-0.1, -0.3, -0.6, -0.8))
    assert accuracy("compare", a, near, "--check").code == 1
    assert accuracy("compare", a, near, "--check", "--floor", again).code == 0
    assert accuracy("compare", a, far, "--check", "--floor", again).code == 1
    replay.chat.server_info = {"version": "2"}
    other = run("other", -0.8)
    assert "no second run of A's server" in accuracy("compare", a, far, "--floor", other).err


def test_a_stock_server_that_kept_the_port_is_not_taken_for_ours(replay):
    replay.chat.server_info = {"version": "1.0.1"}
    a, again, third = (replay(name, greedy([SURE])) for name in ("a", "again", "third"))
    result = accuracy("compare", a, third, "--check", "--floor", again)
    assert result.code == 1 and "B is a third run of stock" in result.last
    replay.chat.server_info |= {"mm_resident": {"version": "0.3.0"}}
    ours = replay("ours", greedy([SURE]))
    assert accuracy("compare", a, ours, "--check", "--floor", again).code == 0


@pytest.mark.parametrize("media", [True, False])
def test_a_failure_says_when_our_reading_of_files_may_be_the_cause(replay, media):
    stock = replay("stock", greedy([SURE]))
    replay.chat.server_info = {"mm_resident": {"media": {"enabled": media}}}
    same, other = replay("same", greedy([SURE])), replay("other", greedy([{"z": 0}]))
    assert "MEDIA=0" not in accuracy("compare", stock, same).out
    result = accuracy("compare", stock, other, "--check")
    assert (result.code, "SGLANG_MM_RESIDENT_MEDIA=0" in result.out) == (1, media)


def test_one_runs_log_probs_suffice_and_none_do_not(replay):
    a, blind = (replay(f"a{traced}", greedy([TIED], traced)) for traced in (True, False))
    b = replay("b", greedy([TIED_OTHERWISE], logprobs=False))
    assert [accuracy("compare", a, b, flag).code for flag in ("--check", "--same")] == [0, 1]
    result = accuracy("compare", blind, b, "--check")
    assert result.code == 1
    assert result.last == "too little to judge: 1 replies part where neither run has log-probs"


def test_ties_that_all_lose_the_expected_answer_fail(replay):
    lines = [HELLO | {"expected": "a"}] * 8
    runs = replay("a", greedy([TIED]), lines), replay("b", greedy([TIED_OTHERWISE]), lines)
    result = accuracy("compare", *runs, "--check")
    assert result.code == 1
    assert result.last.startswith("B is significantly worse")


def test_many_small_shifts_fail_unless_the_floor_has_them_too(replay):
    def run(name, gap):
        return replay(name, greedy([{"a": -0.1, "b": -3 - gap}] * 60))

    a, quiet, noisy, b = map(run, ("a", "quiet", "noisy", "b"), (0, 0.05, 0.15, 0.2))
    result = accuracy("compare", a, b, "--check", "--floor", quiet)
    assert result.code == 1 and result.last.startswith("on average, B's logits differ")
    assert accuracy("compare", a, b, "--check", "--floor", noisy).code == 0


def test_a_batch_files_requests_keep_their_names(replay):
    lines = [{"custom_id": "invoice-7", "body": HELLO}]
    replay("failed", (400, b"too long"), lines)
    assert replay.result.last == "  1 (invoice-7): HTTP 400 too long"
    runs = replay("a", greedy([SURE]), lines), replay("b", greedy([{"z": 0}]), lines)
    assert "|invoice-7|1|a|z|" in accuracy("compare", *runs).out.replace(" ", "")


@pytest.mark.parametrize(
    "line",
    [
        HELLO | {"mm_processor_kwargs": {"images_kwargs": {"max_pixels": 12544}}},
        {"messages": [{"role": "user", "content": [{"image_url": {"max_pixels": 12544}}]}]},
    ],
)
def test_options_that_stock_ignores_are_named_as_the_cause(replay, line):
    stock = replay("stock", greedy([SURE]), [line])
    assert "line 1 sets max_pixels" in replay.result.err
    replay.chat.server_info = {"mm_resident": {"media": {"enabled": True}}}
    result = accuracy("compare", stock, replay("ours", greedy([{"z": 0}]), [line]))
    assert "requests set max_pixels" in result.out and "MEDIA=0" not in result.out
