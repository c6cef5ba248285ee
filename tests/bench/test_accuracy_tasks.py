"""Loading the data sets, from a local copy and from a hub."""

import base64
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from bench.accuracy.tasks import TASKS
from bench.accuracy.tasks.mmmu import SUBJECTS
from bench.errors import BenchError
from tests.bench import accuracy_data as data
from tests.bench.accuracy_stubs import Chat, serve

REPO = Path(__file__).parents[2]


def art_question(root, **changes):
    data.write_mmmu(root, Art=[data.mmmu_row("Art", **changes)])
    return next(q for q in TASKS["mmmu"].load(root, None) if q.id == "validation_Art_1")


def sent(question):
    return [
        part.get("text") or base64.b64decode(part["image_url"]["url"].partition(",")[2])
        for part in question.body()["messages"][0]["content"]
    ]


def test_each_image_follows_its_first_mention(tmp_path):
    red, green = data.picture("red"), data.picture("green")
    blue = data.picture("blue", kind="JPEG")
    question = art_question(
        tmp_path,
        question="Mix <image 2> with <image 1>. What replaces <image 2>?",
        options="['<image 7>', 'nothing']",
        image_1=red,
        image_2=green,
        image_7=blue,
    )
    *parts, ending = sent(question)
    assert parts == [
        "Mix <image 2>",
        green["bytes"],
        " with <image 1>",
        red["bytes"],
        ". What replaces <image 2>?\n(A) <image 7>",
        blue["bytes"],
    ]
    assert ending.startswith("\n(B) nothing\n")
    assert question.body()["messages"][0]["content"][5]["image_url"]["url"].startswith(
        "data:image/jpeg;base64,"
    )


def test_an_unmentioned_image_is_sent_unless_it_belongs_to_the_solution(tmp_path):
    extra, solution = data.picture("green"), data.picture("blue")
    parts = sent(art_question(tmp_path, image_2=extra, image_3=solution, explanation="<image 3>"))
    assert parts[0] == extra["bytes"]
    assert solution["bytes"] not in parts


def test_a_mention_with_no_image_is_reported(tmp_path, capsys):
    art_question(tmp_path, question="<image 1> or <image 2>?")
    assert "validation_Art_1 mentions image 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "keys"), [("['24/7', '3.429']", ["24/7", "3.429"]), ("[0, 1]", ["[0, 1]"])]
)
def test_an_open_question_may_have_several_keys(tmp_path, answer, keys):
    record = art_question(tmp_path, question_type="open", options="[]", answer=answer).record
    assert (record.keys, record.options) == (keys, {})


def test_options_are_never_run(tmp_path):
    witness = tmp_path / "ran"
    with pytest.raises(BenchError, match=r"Art/validation.*row 1: options is not a list"):
        art_question(tmp_path, options=f"[open({str(witness)!r}, 'w').name, 'b']")
    assert not witness.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answer": "?"}, "not one of the options"),
        ({"question": None}, "question must be text"),
        ({"question_type": "essay"}, "question_type"),
        ({"image_1": {"bytes": b"junk"}}, "image_1 is not a readable image"),
        ({"image_1": {"path": "a.png"}}, "image_1 holds no image bytes"),
        ({"id": "validation_Accounting_1"}, "appears twice"),
    ],
)
def test_a_bad_row_is_named(tmp_path, changes, message):
    with pytest.raises(BenchError, match=f"Art/validation.*row 1: .*{message}"):
        art_question(tmp_path, **changes)


def test_a_limit_covers_the_subjects_evenly(tmp_path):
    data.write_mmmu(tmp_path, Accounting=[data.mmmu_row("Accounting", n) for n in (1, 2, 3)])
    subjects = [question.record.subject for question in TASKS["mmmu"].load(tmp_path, 31)]
    assert subjects == [*SUBJECTS, "Accounting"]
    assert len(set(SUBJECTS)) == 30
    charts = TASKS["chartqa"].load(data.write_chartqa(tmp_path), 2)
    assert [question.record.subject for question in charts] == ["human", "machine"]


def test_missing_subjects_are_named(tmp_path):
    data.write_mmmu(tmp_path)
    for subject in ("Art", "Music"):
        next(tmp_path.glob(f"{subject}/validation-*")).unlink()
    with pytest.raises(BenchError, match="lacks the validation split of Art, Music:"):
        TASKS["mmmu"].load(tmp_path, 1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-20]), "cannot read .*parquet"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
            "git lfs pull",
        ),
        (lambda path: path.rename(path.with_name("test-00000-of-00002.parquet")), "expects 2"),
        (lambda path: data.write(path, pa.table({"question": ["q"]})), "lacks the columns"),
        (lambda path: data.write(path, pa.table({"question": ["q"], "answer": ["4"]})), "####"),
    ],
)
def test_a_damaged_copy_is_named(tmp_path, damage, message):
    damage(next(data.write_gsm8k(tmp_path).glob("main/*")))
    with pytest.raises(BenchError, match=message):
        TASKS["gsm8k"].load(tmp_path, None)


def hub(root, repo, fetched):
    """The three routes that the hub's client uses to fetch a data set."""
    commit = "0" * 40
    files = {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*.parquet")}
    oids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}

    def respond(request):
        if request.path.startswith(f"/api/datasets/{repo}/revision/"):
            return 200, {"id": repo, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        if request.path.startswith(f"/api/datasets/{repo}/tree/"):
            return 200, [
                {"type": "file", "path": n, "size": len(files[n]), "oid": oids[n]} for n in files
            ]
        name = request.path.removeprefix(f"/datasets/{repo}/resolve/{commit}/")
        if name not in files:
            return 404, b""
        fetched.add(name)
        return 200, files[name], {"X-Repo-Commit": commit, "ETag": oids[name]}

    return respond


def test_the_hub_is_the_default_and_only_the_needed_split_is_fetched(tmp_path):
    fetched = set()
    files = data.write_mmmu(tmp_path / "hub")
    with serve(hub(files, "MMMU/MMMU", fetched)) as hub_port, serve(Chat()) as port:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub_port}", "HF_HOME": str(tmp_path / "home")}
        mmmu, gsm8k = (
            subprocess.run(
                [sys.executable, "-m", "bench.accuracy", task, "--port", str(port)],
                env={**env, "PYTHONPATH": str(REPO)},
                cwd=tmp_path,
                capture_output=True,
                text=True,
            )
            for task in ("mmmu", "gsm8k")
        )
    assert mmmu.stdout.endswith("correct: 30/30\n"), mmmu.stderr
    assert fetched == {f"{subject}/validation-00000-of-00001.parquet" for subject in SUBJECTS}
    assert gsm8k.returncode == 2
    assert "cannot download openai/gsm8k" in gsm8k.stderr
