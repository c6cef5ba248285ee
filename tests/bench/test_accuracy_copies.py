"""Local copies as people have them give the questions that the hub's layout gives."""

import base64
import csv
import json
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bench.accuracy.tasks import TASKS
from bench.errors import BenchError
from tests.bench import accuracy_data as data
from tests.bench.accuracy_stubs import Chat, accuracy, serve

WRITERS = {"mmmu": data.write_mmmu, "chartqa": data.write_chartqa, "gsm8k": data.write_gsm8k}


def questions(task, path):
    return [(q.id, q.record.subject, q.record.keys, q.prompt) for q in TASKS[task].load(path, None)]


def table_of(source, clean):
    return pa.concat_tables(map(pq.read_table, sorted(clean.rglob(f"{source.split}-*.parquet"))))


def dataset_of(source, clean):
    dataset = datasets.Dataset(table_of(source, clean))
    for column in source.images:
        dataset = dataset.cast_column(column, datasets.Image())
    return dataset


def one_parquet_file(source, clean, out):
    pq.write_table(table_of(source, clean), out / "mine.parquet")
    return out / "mine.parquet"


def jsonl(source, clean, out, image):
    rows = [
        {
            name: image(cell["bytes"]) if name in source.images else cell
            for name, cell in row.items()
            if cell is not None
        }
        for row in table_of(source, clean).to_pylist()
    ]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    (out / "mine.jsonl").write_text(text + "\n", "utf-8-sig", newline="\r\n")
    return out / "mine.jsonl"


def jsonl_with_base64(source, clean, out):
    return jsonl(source, clean, out, lambda image: base64.b64encode(image).decode())


def jsonl_with_paths(source, clean, out):
    def save(image):
        (out / f"{hash(image)}.png").write_bytes(image)
        return f"{hash(image)}.png"

    return jsonl(source, clean, out, save)


def json_array(source, clean, out):
    lines = jsonl_with_base64(source, clean, out).read_text("utf-8-sig").split("\n")
    (out / "mine.json").write_text(json.dumps([json.loads(x) for x in lines if x], indent=2))
    return out / "mine.json"


def spreadsheet(source, clean, out):
    """As Excel saves it in Europe, with capitals in the header and empty rows."""
    lines = jsonl_with_base64(source, clean, out).read_text("utf-8-sig").split("\n")
    rows = [{name.title(): cell for name, cell in json.loads(x).items()} for x in lines if x]
    with (out / "mine.CSV").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows([rows[0], {}, *rows[1:], {}])
    return out / "mine.CSV"


def file_named_for_the_split(source, clean, out):
    jsonl_with_base64(source, clean, out).rename(out / f"{source.split}.jsonl")
    return out


def converted_branch(source, clean, out):
    data.write(out / f"default/{source.split}/0000.parquet", table_of(source, clean))
    return out


def saved_split(source, clean, out):
    dataset_of(source, clean).save_to_disk(out, num_shards=2)
    return out


def saved_splits(source, clean, out):
    dataset = dataset_of(source, clean)
    datasets.DatasetDict({"dev": dataset.take(1), source.split: dataset}).save_to_disk(out)
    return out


def hub_cache_folder(source, clean, out):
    folder = out / f"datasets--{source.repo.replace('/', '--')}"
    (folder / "blobs").mkdir(parents=True)
    for number, file in enumerate(clean.rglob("*.parquet")):
        blob = shutil.copy(file, folder / "blobs" / str(number))
        for revision in ("new", "old"):
            link = folder / "snapshots" / revision / file.relative_to(clean)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(blob)
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("new")
    return folder


def whole_hub_cache(source, clean, out):
    return hub_cache_folder(source, clean, out).parent


def load_dataset_cache(source, clean, out):
    files = sorted(map(str, clean.rglob(f"{source.split}-*.parquet")))
    datasets.DatasetDict.from_parquet({source.split: files}, cache_dir=str(out))
    return out


def lmms_lab(source, clean, out):
    """One folder for all subjects, and for ChartQA other columns."""
    rows = table_of(source, clean).to_pylist()
    if "query" in source.columns:
        types = ("human_test", "augmented_test")
        rows = [
            {
                "type": types[row["human_or_machine"]],
                "question": row["query"],
                "answer": row["label"][0],
                "image": row["image"],
            }
            for row in rows
        ]
    data.write(out / f"data/{source.split}-00000-of-00001.parquet", pa.Table.from_pylist(rows))
    data.write(out / "data/dev-00000-of-00001.parquet", pa.Table.from_pylist(rows[:1]))
    return out


@pytest.fixture(scope="module", params=WRITERS)
def clean(request, tmp_path_factory):
    return request.param, WRITERS[request.param](tmp_path_factory.mktemp("clean"))


@pytest.mark.parametrize(
    "copy",
    [
        one_parquet_file,
        jsonl_with_base64,
        jsonl_with_paths,
        json_array,
        spreadsheet,
        file_named_for_the_split,
        converted_branch,
        saved_split,
        saved_splits,
        hub_cache_folder,
        whole_hub_cache,
        load_dataset_cache,
        lmms_lab,
    ],
)
def test_a_copy_gives_the_same_questions(clean, copy, tmp_path):
    task, root = clean
    assert questions(task, copy(TASKS[task].source, root, tmp_path)) == questions(task, root)


def test_a_single_subject(tmp_path):
    root = data.write_mmmu(tmp_path / "all", Art=[data.mmmu_row("Art", n) for n in (1, 2)])
    shutil.copytree(root / "Art", tmp_path / "some" / "Art")
    with serve(Chat()) as port:
        for number, path in enumerate([root / "Art", tmp_path / "some"]):
            output = tmp_path / f"{number}.jsonl"
            result = accuracy("mmmu", "--port", port, "--dataset-path", path, "--output", output)
            assert (result.code, result.last) == (0, "correct: 2/2")
            assert "subjects with no question: 29" in result.out


@pytest.mark.parametrize("with_splits", [False, True])
def test_subjects_that_were_saved_one_by_one(tmp_path, with_splits):
    root, source = data.write_mmmu(tmp_path / "hub"), TASKS["mmmu"].source
    for subject in source.folders:
        saved = dataset_of(source, root / subject)
        if with_splits:
            saved = datasets.DatasetDict(dev=saved, validation=saved)
        saved.save_to_disk(tmp_path / "saved" / subject)
    assert questions("mmmu", tmp_path / "saved") == questions("mmmu", root)


def test_another_configuration_is_not_asked_too(tmp_path):
    expected = questions("gsm8k", data.write_gsm8k(tmp_path))
    shutil.copytree(tmp_path / "main", tmp_path / "socratic")
    assert questions("gsm8k", tmp_path) == expected
    (tmp_path / "main").rename(tmp_path / "other")
    with pytest.raises(BenchError, match=r"both .*other.* and .*socratic.* hold the split"):
        questions("gsm8k", tmp_path)


ROW = {"query": "q", "label": "1", "human_or_machine": 0, "image": "gone.png"}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xlsx", "query,label", r"a\.xlsx is not a \.csv, "),
        ("a.csv", "query,label\nq,1,2", "line 2 has more cells than the header"),
        ("a.csv", "query,query\nq,1", "two columns are named query"),
        ("a.csv", "query;label;type;image\nq;0,25;0;a", "line 2: 0,25 is unclear"),
        ("a.tsv", "query\tlabel\ttype\timage\nq\t(3.75)\t0\ta", r"line 2: \(3.75\) is unclear"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", '{"prompt": "q"}', r"lacks the columns .* it has \['prompt'\]"),
        ("a.jsonl", json.dumps(ROW), r"line 1: image .* names no file: 'gone\.png'"),
        ("a.jsonl", json.dumps(ROW | {"image": None}), "line 1: image is empty"),
        ("a.jsonl", "[" * 100_000, "is damaged: .*recursion"),
        ("a.arrow", "junk", r"cannot read .*a\.arrow"),
    ],
    ids=range(11),
)
def test_a_file_that_cannot_be_used_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(BenchError, match=message):
        questions("chartqa", tmp_path / name)


def test_a_column_that_the_task_would_drop_is_named(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("question,answer,hint\nHow many?,#### 007,few")
    assert questions("gsm8k", path)[0][2] == ["007"]
    assert "does not use the columns ['hint']" in capsys.readouterr().err
    path.write_text(path.read_text().replace("hint", "Image"))
    with pytest.raises(BenchError, match="the column image, which this task would not send"):
        questions("gsm8k", path)


def test_a_folder_without_the_split_is_named(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list([ROW])).save_to_disk(tmp_path)
    with pytest.raises(BenchError, match="lacks the test split"):
        questions("chartqa", tmp_path)
    with pytest.raises(BenchError, match="absent does not exist"):
        questions("chartqa", tmp_path / "absent")
