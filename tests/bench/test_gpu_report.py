"""The report's plan, and that no step's fate costs the others."""

import sys
from functools import partial

import pytest
import torch

from bench import gpu_report
from bench.accuracy import cli as accuracy_cli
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
        Step(
            "Works", partial(python, "-c", "import os; print(os.getenv('X') * 2)", env={"X": "7"})
        ),
    ]
    gpu_report.run(steps, GPU, tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert outcomes(report) == {"Crashes": "**failed**", "Raises": "**failed**", "Works": "done"}
    assert "so far 2\nno memory\nexit code 1" in report
    assert "$ X=7 python -c" in report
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
        gpu_report.run(steps, GPU, tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert outcomes(report) == {"A": "done", "B": "interrupted", "C": "not run"}
    assert "## A\n\n42" in report
    assert cleaned.exists()


def test_the_plan_compares_with_and_without_the_opt_in_features(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        gpu_report, "python", lambda *words, env={}, **_: calls.append(([*map(str, words)], env))
    )
    flags = ["--preset", "sharegpt", "--rounds", "3", "--tp", "2", "--output", str(tmp_path)]
    steps = list(gpu_report.plan(gpu_report.parse(["--model-path", "m", *flags]), "cuda"))
    start_servers = ["Accuracy: stock", "Accuracy: ours", "Accuracy: ours-opt-in"]
    assert [step.title for step in steps if step.title in start_servers] == start_servers
    for step in steps:
        if step.title not in start_servers:
            step.action()

    modules = [*["pytest"] * 4, "bench.kernels", "bench.host_cost"]
    assert [words[1] for words, _ in calls[:6]] == modules
    assert [words[6:] for words, _ in calls[:4]] == [
        ["tests/kernels", "-m", "not gpu"],
        ["tests/srt", "-m", "not gpu"],
        ["tests/scheduler"],
        ["tests", "-m", "gpu"],
    ]
    for (words, env), value in zip(calls[6:8], "01", strict=True):
        serving = serving_cli.parse(words[2:])
        assert (serving.preset, serving.rounds) == ([("sharegpt", {})], 3)
        assert serving.server_flags == ["--tp", "2"]
        assert env == {"SGLANG_MM_RESIDENT_MOE": value}
    compared = [accuracy_cli._parser().parse_args(words[2:]) for words, _ in calls[8:]]
    assert [(each.a.name, each.b.name) for each in compared] == [
        ("gsm8k-stock.jsonl", "gsm8k-ours.jsonl"),
        ("gsm8k-stock.jsonl", "gsm8k-ours-opt-in.jsonl"),
    ]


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

    with pytest.raises(SystemExit):
        gpu_report.main(["--model-path", "m", "--output", str(tmp_path)])
    assert "new or empty folder" in capsys.readouterr().err
