"""Writes tiny data sets with the hub's folders, file names and column types."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from bench.accuracy.tasks.mmmu import SUBJECTS

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
MMMU_SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("id", "question", "options", "explanation")]
    + [(f"image_{number}", IMAGE) for number in range(1, 8)]
    + [
        (name, pa.string())
        for name in ("img_type", "answer", "topic_difficulty", "question_type", "subfield")
    ]
)


def picture(colour, *, kind="PNG"):
    file = io.BytesIO()
    Image.new("RGB", (56, 56), colour).save(file, kind)
    return {"bytes": file.getvalue(), "path": f"picture.{kind.lower()}"}


def mmmu_row(subject, number=1, **changes):
    return {
        "id": f"validation_{subject}_{number}",
        "question": f"{subject} {number}: what colour is <image 1>?",
        "options": "['blue', 'red', 'green']",
        "explanation": "",
        "image_1": picture("red"),
        "answer": "B",
        "question_type": "multiple-choice",
        **changes,
    }


def write_mmmu(root, **rows_by_subject):
    """Each subject that is not given gets one question, whose key is B."""
    for subject in SUBJECTS:
        rows = rows_by_subject.get(subject) or [mmmu_row(subject)]
        table = pa.Table.from_pylist(rows, MMMU_SCHEMA)
        write(root / subject / "validation-00000-of-00001.parquet", table)
    (root / "Art" / "test-00000-of-00001.parquet").write_text("another split, never read")
    return root


def write_chartqa(root, image=None):
    """The first half are by humans, as on the hub."""
    labels = ("40", "Yes", "0.25", "Spain")
    rows = [
        {
            "image": image or picture("red"),
            "query": f"Chart {index}?",
            "label": [label],
            "human_or_machine": int(index >= len(labels) / 2),
        }
        for index, label in enumerate(labels)
    ]
    write(root / "data/test-00000-of-00001-0123456789abcdef.parquet", pa.Table.from_pylist(rows))
    return root


def write_gsm8k(root, count=4):
    """Question n's key is n * 1000, written with a comma."""
    rows = [
        {"question": f"Problem {n}.", "answer": f"It is <<{n}*1000>> in all.\n#### {n * 1000:,}"}
        for n in range(count)
    ]
    write(root / "main/test-00000-of-00001.parquet", pa.Table.from_pylist(rows))
    return root


def write(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
