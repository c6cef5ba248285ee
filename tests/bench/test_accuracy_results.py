"""Scoring and comparing saved responses."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench.accuracy import results
from bench.accuracy.compare import interval
from tests.bench.accuracy_stubs import accuracy

REPO = Path(__file__).parents[2]
VERSION_1 = Path(__file__).with_name("accuracy_results_v1.jsonl")


def recorded(path, responses):
    """In the form of MMMU's published outputs. Every key is A; None is a failed request."""
    lines = [
        {
            "id": f"validation_Art_{number}",
            "question_type": "multiple-choice",
            "answer": "A",
            "all_choices": ["A", "B", "C"],
            "index2ans": {"A": "red", "B": "green", "C": "blue"},
            **({"error": "HTTP 500"} if response is None else {"response": response}),
        }
        for number, response in enumerate(responses)
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_version_1_opens():
    result = accuracy("mmmu", "--responses", VERSION_1)
    assert (result.code, result.last) == (0, "correct: 2/3")
    assert "unparsed, scored as wrong: 1 (validation_Music_1)" in result.out
    assert "questions: 3, where the full set has 900" in result.out
    assert "subjects with no question: 27 (Accounting," in result.out


def test_version_2_opens_whole():
    path = VERSION_1.with_name("accuracy_results_v2.jsonl")
    header, *records = map(json.loads, path.read_text().splitlines())
    run = results.read(path)
    assert run.header.model_dump(exclude_unset=True) == header
    assert [each.model_dump(exclude_unset=True) for each in run.records.values()] == records


def test_same_fails_on_answers_that_a_lenient_key_hides(tmp_path):
    files = [tmp_path / name for name in "ab"]
    header = json.loads(VERSION_1.read_text().partition("\n")[0]) | {"task": "chartqa"}
    for path, total in zip(files, (1000, 1040), strict=True):
        record = {"question_type": "open", "answer": "1000", "response": f"Answer: {total}"}
        lines = [header, *(record | {"id": f"test_{n}"} for n in range(50))]
        path.write_text("\n".join(map(json.dumps, lines)))
    assert accuracy("compare", *files, "--check").code == 0
    result = accuracy("compare", *files, "--same")
    assert (result.code, result.last) == (1, "50 answers changed, and --same allows none")
    assert accuracy("compare", files[0], files[0], "--same").code == 0


def test_recorded_responses_need_no_header(tmp_path):
    path = recorded(tmp_path / "a.jsonl", ["(A)", "It is red.", "B", "\u2028"])
    assert accuracy("mmmu", "--responses", path).last == "correct: 2/4"
    # Qwen-VL's published responses are not ours to ship. MMMU's scorer gets 309 without guessing.
    for published in REPO.parent.glob("shared/mmmu/qwen_vl_responses.jsonl"):
        correct, total = accuracy("mmmu", "--responses", published).last.split()[1].split("/")
        assert (int(correct) >= 309, total) == (True, "900")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_opens(tmp_path, encoding):
    path = tmp_path / "a.jsonl"
    path.write_text(VERSION_1.read_text() + "\n", encoding, newline="\r\n")
    assert accuracy("mmmu", "--responses", path).last == "correct: 2/3"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b.replace(b'"version": 1', b'"version": 5'), "line 1: results version 5"),
        (lambda b: b + b"[" * 100_000, "a.jsonl, line 6: the JSON is nested too deeply"),
        (lambda b: b.replace(b'"mmmu"', b'"gsm8k"'), "responses to gsm8k, not mmmu"),
        (lambda b: b[:-20], "line 5: damaged JSON"),
        (lambda b: b.replace(b"Half", b"\xbd"), "line 3: not UTF-8"),
        (lambda b: b + b, "line 6: a header belongs on the first line"),
        (lambda b: b + b.splitlines()[2], "line 6: validation_Math_1 already has a response"),
        (lambda b: b + b"[]", "line 6: each line must hold one JSON object"),
        (lambda b: b.replace(b'"answer": "A", ', b""), "line 4: 'answer': Field required"),
        (lambda b: b.replace(b'"Answer: B"', b"null"), "line 5: a record needs either"),
        (lambda b: b.replace(b"_Math_", b"_Maths_"), "line 3: the id 'validation_Maths_1'"),
        (lambda b: b"", "holds no responses"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    path = tmp_path / "a.jsonl"
    path.write_bytes(damage(VERSION_1.read_bytes()))
    result = accuracy("mmmu", "--responses", path)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_a_missing_file_is_named(tmp_path):
    assert "No such file" in accuracy("mmmu", "--responses", tmp_path / "a.jsonl").err


def test_an_export_cannot_replace_the_responses(tmp_path):
    path = recorded(tmp_path / "a.jsonl", "A")
    assert "would overwrite" in accuracy("mmmu", "--responses", path, "--export", path).err
    assert accuracy("mmmu", "--responses", path).last == "correct: 1/1"


def test_compare_lists_changed_answers_and_leaves_out_failures(tmp_path):
    a = recorded(tmp_path / "a.jsonl", ["A", "A", "A", "B", "B", "A", "A"])
    b = recorded(tmp_path / "b.jsonl", ["A", "Answer: A", "B", "C", "?", None])
    result = accuracy("compare", a, b, "--check")
    rows = [line.replace(" ", "") for line in result.out.splitlines() if "validation_" in line]
    assert rows == [
        "|validation_Art_2|A|A(right)|B|",
        "|validation_Art_3|A|B|C|",
        "|validation_Art_4|A|B|(unparsed)|",
    ]
    assert "left out, failed or missing in either run: 2" in result.out
    assert "identical responses: 1/5" in result.out
    assert result.code == 1
    assert "1 of B's 6 requests failed; B lacks 1 of the 7 questions" in result.last


GOOD = ["A"] * 450 + ["B"] * 450
NOISE = ["qwrt"] * 890 + ["A"] * 10


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (GOOD, GOOD[:10] + [None] * 890, "890 of B's 900 requests failed"),
        (GOOD, GOOD[:700], "B lacks 200 of the 900 questions"),
        (GOOD[:10], GOOD, "A lacks 890 of the 900 questions"),
        (["A", None], ["A", None], "1 of A's 2 requests failed; 1 of B's 2 requests failed"),
        (NOISE, NOISE, "890 of A's 900 responses are unparsed"),
        ("AAAAA", "BBBBB", "A has only 5 right"),
    ],
)
def test_a_check_with_too_little_to_judge_fails_and_says_why(tmp_path, a, b, reason):
    files = recorded(tmp_path / "a.jsonl", a), recorded(tmp_path / "b.jsonl", b)
    result = accuracy("compare", *files, "--check")
    assert result.code == 1
    assert result.last.startswith(f"too little to judge: {reason}")
    assert "no significant difference" not in result.out


def test_a_check_passes_a_complete_run_with_a_small_loss(tmp_path):
    a, b = recorded(tmp_path / "a.jsonl", GOOD), recorded(tmp_path / "b.jsonl", ["?", *GOOD[1:]])
    result = accuracy("compare", a, b, "--check")
    assert result.code == 0
    assert result.last == "no significant difference (exact McNemar test, p = 1)"


def test_compare_finds_a_significant_loss(tmp_path):
    a = recorded(tmp_path / "a.jsonl", "A" * 9 + "B" + "A" * 10)
    b = recorded(tmp_path / "b.jsonl", "B" * 9 + "A" + "A" * 10)
    p = f"p = {2 * (1 + 10) / 2**10:.3g})"  # At most one head in ten tosses, either way round.
    worse, better = accuracy("compare", a, b, "--check"), accuracy("compare", b, a, "--check")
    assert (worse.code, worse.last) == (1, f"B is significantly worse (exact McNemar test, {p}")
    assert (better.code, better.last) == (0, f"B is significantly better (exact McNemar test, {p}")
    assert "B - A: -40.00 points" in worse.out
    assert accuracy("compare", a, b).code == 0


def test_the_interval_covers_the_true_difference_95_times_in_100():
    draws = np.random.default_rng(0).multinomial(900, [0.06, 0.04, 0.9], size=4000)
    bounds = [interval(lost, gained, 900) for lost, gained, _ in draws]
    assert 0.94 < np.mean([low <= -0.02 <= high for low, high in bounds]) < 0.965


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"mmmu"', '"chartqa"', "is of chartqa"),
        ("2222", "4444", "validation_Math_1 has a different prompt or key"),
        ('_1"', '_2"', "no question has a response in both"),
    ],
)
def test_compare_refuses_runs_of_different_questions(tmp_path, old, new, message):
    other = tmp_path / "b.jsonl"
    other.write_text(VERSION_1.read_text().replace(old, new))
    assert message in accuracy("compare", VERSION_1, other).err


def test_help_imports_no_library():
    command = [sys.executable, "-X", "importtime", "-m", "bench.accuracy", "mmmu", "--help"]
    result = subprocess.run(command, cwd=REPO, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"pyarrow", "pydantic", "requests", "scipy", "torch"}
