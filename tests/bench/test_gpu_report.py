"""The report's plan, and that no step's fate costs the others."""

import sys

import pytest
import torch

from bench import gpu_report
from bench.accuracy import cli as accuracy_cli
from bench.errors import BenchError
from bench.gpu_report import Step
from bench.serving import cli as serving_cli

GPU = {"gpu": "2 x Some GPU", "device": "cuda", "torch": "9.9"}
HOST_COST = ("single", {"name": "host-cost"})


def outcomes(report):
    rows = [line.split("|") for line in report.splitlines() if line.startswith("|")][2:]
    return {row[1].strip(): row[2].strip() for row in rows}


@pytest.fixture
def step(tmp_path_factory, monkeypatch):
    """A step that runs some code."""
    folder = tmp_path_factory.mktemp("steps")
    (folder / "evaluate.py").write_text("import sys; exec(sys.argv[1])")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return lambda title, code="": Step(title, ("evaluate", code))


def test_a_failing_step_is_recorded_and_the_rest_still_run(step, tmp_path):
    crash = step("Crashes", "print('so far', 1 + 1); sys.exit('no' + ' memory')")
    raises = step("Raises", "\0")  # no process can take this argument
    assert gpu_report.run([crash, raises, step("Works", "print(7 * 11)")], GPU, tmp_path) == 2
    report = (tmp_path / "report.md").read_text()
    assert outcomes(report) == {"Crashes": "**failed**", "Raises": "**failed**", "Works": "done"}
    assert "so far 2\nno memory\nexit code 1" in report
    assert "$ python -m evaluate 'print(7 * 11)'\n77\n" in report
    assert "- gpu: 2 x Some GPU\n- device: cuda\n- torch: 9.9" in report
    assert "no GPU" not in report


def test_an_interruption_keeps_finished_steps_and_lets_the_child_clean_up(
    step, tmp_path, monkeypatch
):
    cleaned = tmp_path / "cleaned"
    child = (
        "import time; from bench.errors import note\n"
        "from bench.errors import unwind_on_signals\n"
        "unwind_on_signals()\n"
        "try: note('serving'); time.sleep(60)\n"
        f"except KeyboardInterrupt: open({str(cleaned)!r}, 'w').close()"
    )

    def press_ctrl_c(line):
        if line.strip() == "serving":
            raise KeyboardInterrupt

    monkeypatch.setattr(gpu_report, "note", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        gpu_report.run([step("A", "print(6 * 7)"), step("B", child), step("C")], GPU, tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert outcomes(report) == {"A": "done", "B": "interrupted", "C": "not run"}
    assert "\n42\n" in report
    assert cleaned.exists()


def test_a_report_is_resumed_in_parts_but_never_with_other_settings(step, tmp_path):
    gpu_report.run([step("A", "print(1)"), step("B", "1 / 0")], GPU, tmp_path)
    assert gpu_report.run([step("C", "print(3)")], GPU, tmp_path) == 1
    assert gpu_report.run([step("A", "print(4)"), step("B", "print(2)")], GPU, tmp_path) == 0
    report = (tmp_path / "report.md").read_text()
    assert outcomes(report) == dict.fromkeys("ABC", "done")
    assert [line for line in report.splitlines() if line.isdecimal()] == ["1", "2", "3"]
    with pytest.raises(BenchError, match=r"torch was '9\.9', and is now '10'"):
        gpu_report.run([step("D")], GPU | {"torch": "10"}, tmp_path)


@pytest.fixture
def plan(tmp_path):
    """Each step's words."""

    def steps(*flags):
        args = gpu_report.parse(["--model-path", "m", "--output", str(tmp_path), *flags])
        return [[*map(str, step.words)] for step in gpu_report.plan(args)]

    return steps


def test_the_plan_gives_each_command_what_it_takes(plan):
    flags = ("--preset", "sharegpt", "--rounds", "3", "--limit", "5", "--tp", "2")
    *calls, serving, stock, ours, compare = plan(*flags)
    assert [words[0] for words in calls] == ["pytest", "bench.kernels"]
    serving = serving_cli.parse(serving[1:])
    assert (serving.preset, serving.rounds) == ([("sharegpt", {}), HOST_COST], 3)
    assert (serving.server_flags, serving.side_by_side) == (["--tp", "2"], False)
    stock, ours, compare = (
        accuracy_cli._parser().parse_args(x[1:]) for x in (stock, ours, compare)
    )
    assert (ours.command, ours.limit) == ("gsm8k", 5)
    assert (compare.a.name, compare.b.name) == ("gsm8k-stock.jsonl", "gsm8k-ours.jsonl")
    assert compare.a == stock.output != ours.output == compare.b


def test_a_quick_report_starts_its_two_servers_once(plan):
    (words,) = plan("--quick", "--preset", "single")
    serving = serving_cli.parse(words[1:])
    assert (serving.side_by_side, serving.rounds) == (True, 3)
    assert serving.preset == [("single", {"prompts": 64})]


def test_the_host_cost_alone_keeps_the_presets_device(plan):
    (words,) = plan("--only", "host-cost", "--preset", "cpu")
    serving = serving_cli.parse(words[1:])
    assert (serving.preset, serving.server_flags) == ([HOST_COST], ["--device", "cpu"])


def test_a_weightless_model_is_scored_only_on_local_data(plan, capsys):
    flags = ("--only", "accuracy", "--load-format", "dummy")
    assert len(plan(*flags, "--dataset-path", "data")) == 3
    assert plan(*flags) == []
    assert "dummy weights give noise" in capsys.readouterr().err


def test_the_report_names_this_machine_and_says_when_it_has_no_gpu(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # main() would drop it for later tests
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(gpu_report, "plan", lambda args: [Step(args.preset, ["absent"])])
    assert gpu_report.main(["--model-path", "m", "--output", str(tmp_path)]) == 1
    report = (tmp_path / "report.md").read_text()
    assert "This machine has no GPU. Nothing below is a GPU measurement." in report
    assert outcomes(report) == {"cpu": "**failed**"}
    assert f"- torch: {torch.__version__.partition('+')[0]}" in report
    assert f"- python: {sys.version.split()[0]}" in report
    assert "failed steps: 1" in capsys.readouterr().out

    assert gpu_report.main(["--model-path", "other", "--output", str(tmp_path)]) == 2
    assert "model path was 'm', and is now 'other'" in capsys.readouterr().err
    (tmp_path / "steps.json").unlink()
    with pytest.raises(SystemExit):
        gpu_report.main(["--model-path", "m", "--output", str(tmp_path)])
    assert "new or empty folder" in capsys.readouterr().err
