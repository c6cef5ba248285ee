"""The report's plan, and that no step's fate costs the others."""

import sys
from functools import partial

import pytest
import torch

from bench import gpu_report
from bench.accuracy import cli as accuracy_cli
from bench.errors import BenchError
from bench.gpu_report import Step, python
from bench.serving import cli as serving_cli

GPU = {"gpu": "2 x Some GPU", "device": "cuda", "torch": "9.9"}


def outcomes(report):
    rows = [line.split("|") for line in report.splitlines() if line.startswith("|")][2:]
    return {row[1].strip(): row[2].strip() for row in rows}


def test_a_failing_step_is_recorded_and_the_rest_still_run(tmp_path):
    crash = "import sys; print('so far', 1 + 1); sys.exit('no' + ' memory')"
    steps = [
        Step("Crashes", partial(python, "-c", crash)),
        Step("Raises", lambda: {}["key"]),
        Step("Works", partial(python, "-c", "print(7 * 11)")),
    ]
    gpu_report.run(steps, GPU, tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert outcomes(report) == {"Crashes": "**failed**", "Raises": "**failed**", "Works": "done"}
    assert "so far 2\nno memory\nexit code 1" in report
    assert "$ python -c" in report
    assert "\n77\n" in report
    assert "- gpu: 2 x Some GPU\n- device: cuda\n- torch: 9.9" in report
    assert "no GPU" not in report


def test_an_interruption_keeps_finished_steps_and_lets_the_child_clean_up(tmp_path, monkeypatch):
    cleaned = tmp_path / "cleaned"
    child = (
        "import time; from bench.errors import note\n"
        "from bench.harness.signals import unwind_on_signals\n"
        "unwind_on_signals()\n"
        "try: note('serving'); time.sleep(60)\n"
        f"except KeyboardInterrupt: open({str(cleaned)!r}, 'w').close()"
    )

    def press_ctrl_c(line):
        if line.strip() == "serving":
            raise KeyboardInterrupt

    monkeypatch.setattr(gpu_report, "note", press_ctrl_c)
    steps = [Step("A", lambda: "42"), Step("B", partial(python, "-c", child)), Step("C", str)]
    with pytest.raises(KeyboardInterrupt):
        gpu_report.run(steps, GPU, tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert outcomes(report) == {"A": "done", "B": "interrupted", "C": "not run"}
    assert "## A\n\n42" in report
    assert cleaned.exists()


def test_a_report_is_resumed_in_parts_but_never_with_other_settings(tmp_path):
    gpu_report.run([Step("A", lambda: "first"), Step("B", lambda: 1 / 0)], GPU, tmp_path)
    gpu_report.run([Step("C", lambda: "third")], GPU, tmp_path)
    gpu_report.run([Step("A", lambda: "again"), Step("B", lambda: "second")], GPU, tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert outcomes(report) == dict.fromkeys("ABC", "done")
    assert report.endswith("## A\n\nfirst\n\n## B\n\nsecond\n\n## C\n\nthird\n")
    with pytest.raises(BenchError, match=r"torch was '9\.9', and is now '10'"):
        gpu_report.run([Step("D", str)], GPU | {"torch": "10"}, tmp_path)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """The steps for some flags. Those that start no server here return their command."""
    monkeypatch.setattr(gpu_report, "python", lambda *words, **_: [*map(str, words)])

    def steps(*flags):
        args = gpu_report.parse(["--model-path", "m", "--output", str(tmp_path), *flags])
        return list(gpu_report.plan(args, "cuda"))

    return steps


def test_the_plan_gives_each_command_what_it_takes(plan):
    steps = plan("--preset", "sharegpt", "--rounds", "3", "--tp", "2")
    assert [step.title for step in steps[7:9]] == ["Accuracy: stock", "Accuracy: ours"]
    *calls, serving, compare = (step.action() for step in steps[:7] + steps[9:])
    assert [words[1] for words in calls] == [*["pytest"] * 4, "bench.kernels", "bench.host_cost"]
    assert [words[6:] for words in calls[:4]] == [
        ["tests/kernels", "-m", "not gpu"],
        ["tests/srt", "-m", "not gpu"],
        ["tests/scheduler"],
        ["tests", "-m", "gpu"],
    ]
    serving = serving_cli.parse(serving[2:])
    assert (serving.preset, serving.rounds) == ([("sharegpt", {})], 3)
    assert (serving.server_flags, serving.side_by_side) == (["--tp", "2"], False)
    compared = accuracy_cli._parser().parse_args(compare[2:])
    assert (compared.a.name, compared.b.name) == ("gsm8k-stock.jsonl", "gsm8k-ours.jsonl")


def test_a_quick_report_starts_its_two_servers_once(plan):
    (step,) = plan("--quick", "--preset", "single")
    serving = serving_cli.parse(step.action()[2:])
    assert (serving.side_by_side, serving.rounds, serving.preset) == (True, 2, [("single", {})])


def test_a_weightless_model_is_scored_only_on_local_data(plan, tmp_path):
    flags = ("--only", "accuracy", "--load-format", "dummy")
    assert [step.outcome for step in plan(*flags, "--dataset-path", "data")] == ["not run"] * 3
    gpu_report.run(plan(*flags), GPU, tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert outcomes(report) == {"Accuracy": "skipped"}
    assert "Dummy weights give meaningless answers" in report


def test_the_report_names_this_machine_and_says_when_it_has_no_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # main() would drop it for later tests
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(gpu_report, "plan", lambda args, _: [Step(args.preset, lambda: 1 / 0)])
    assert gpu_report.main(["--model-path", "m", "--output", str(tmp_path)]) == 1
    report = (tmp_path / "report.md").read_text()
    assert "This machine has no GPU. Nothing below is a GPU measurement." in report
    assert outcomes(report) == {"cpu": "**failed**"}
    assert f"- torch: {torch.__version__.partition('+')[0]}" in report
    assert f"- python: {sys.version.split()[0]}" in report
    assert "1 of 1 steps failed" in capsys.readouterr().out

    assert gpu_report.main(["--model-path", "other", "--output", str(tmp_path)]) == 2
    assert "model path was 'm', and is now 'other'" in capsys.readouterr().err
    (tmp_path / "steps.json").unlink()
    with pytest.raises(SystemExit):
        gpu_report.main(["--model-path", "m", "--output", str(tmp_path)])
    assert "new or empty folder" in capsys.readouterr().err
