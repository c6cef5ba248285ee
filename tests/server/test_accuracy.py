"""The accuracy runner against our real server. The random model's replies are noise, so the
check is that they are the noise that Transformers generates from the intended prompt."""

import base64
import json

import pytest

from bench.accuracy.tasks.base import INSTRUCTION
from bench.harness.prompts import Image, Prompt
from tests.bench import accuracy_data as data
from tests.bench.accuracy_stubs import accuracy, saved

NEW_TOKENS = 8
WIDE, TALL = Image(112, 56, seed=1), Image(56, 140, seed=2)


def cell(image):
    return {"bytes": base64.b64decode(image.url().partition(",")[2])}


@pytest.fixture
def run(default_server, tmp_path):
    def run(task, name, *flags):
        output = tmp_path / name
        result = accuracy(
            *(task, "--port", default_server.port, "--dataset-path", tmp_path),
            *("--max-tokens", NEW_TOKENS, "--output", output, *flags),
        )
        result.records = {record["id"]: record for record in saved(output)}
        return result

    return run


def greedy(judge, *parts):
    inputs = judge.encode(Prompt(*parts), chat=True)
    tokens = judge.model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
    return judge.processor.decode(
        tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )


def test_mmmu_puts_each_image_in_its_place(default_server, run, judge, tmp_path):
    row = data.mmmu_row(
        "Art",
        question="Which is like <image 2>?",
        options="['<image 1>', 'none']",
        image_1=cell(WIDE),
        image_2=cell(TALL),
    )
    data.write_mmmu(tmp_path, Art=[row])
    result = run("mmmu", "a.jsonl")
    assert (result.code, len(result.records)) == (0, 30)
    assert result.last.endswith("/30")
    header = json.loads((tmp_path / "a.jsonl").read_text().partition("\n")[0])
    server = header["server"]
    assert header["mm_resident"] and server["switches"]["SGLANG_MM_RESIDENT"]
    assert server["sglang_version"] == default_server.info()["version"]
    assert server["flags"]["--device"] == "cpu" and "--port" not in server["flags"]

    def reply_to(first, second):
        ending = f"\n(B) none\n\n{INSTRUCTION.format('the letter of the right option')}"
        return greedy(judge, "Which is like <image 2>", first, "?\n(A) <image 1>", second, ending)

    assert result.records["validation_Art_1"]["response"] == reply_to(TALL, WIDE)
    assert reply_to(TALL, WIDE) != reply_to(WIDE, TALL)

    run("mmmu", "b.jsonl", "--limit", 4, "--concurrency", 1)
    assert "identical responses: 4/4" in accuracy("compare", *tmp_path.glob("*.jsonl")).out


def test_chartqa(default_server, run, judge, tmp_path):
    data.write_chartqa(tmp_path, image=cell(WIDE))
    result = run("chartqa", "a.jsonl")
    assert (result.code, len(result.records)) == (0, 4)
    instruction = INSTRUCTION.format("one number without units, or as few words as possible")
    assert result.records["test_2"]["response"] == greedy(judge, WIDE, f"Chart 2?\n\n{instruction}")


def test_gsm8k(default_server, run, judge, tmp_path):
    data.write_gsm8k(tmp_path)
    result = run("gsm8k", "a.jsonl")
    assert (result.code, len(result.records)) == (0, 4)
    expected = greedy(judge, f"Problem 3.\n\n{INSTRUCTION.format('one number')}")
    assert result.records["test_3"]["response"] == expected


def test_a_request_that_the_server_rejects_is_not_an_answer(default_server, run, tmp_path):
    data.write_gsm8k(tmp_path, count=1)
    result = run("gsm8k", "a.jsonl", "--extra-body", '{"top_p": 7}')
    assert (result.code, result.last) == (1, "correct: 0/0")
    assert "HTTP 400" in result.out
    assert "top_p" in result.out
