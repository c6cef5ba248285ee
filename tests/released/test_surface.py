"""Whatever a release offered is still there. tests/server/test_launcher.py holds /server_info."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from bench.accuracy import results
from bench.accuracy.cli import main as accuracy
from bench.serving.cli import main as serving
from sglang_mm_resident import _switches, kernels
from sglang_mm_resident.kernels import _tuning
from tests.released import surface

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "0.2.0.json").read_text())


@pytest.mark.parametrize("command", surface.COMMANDS)
def test_flags(command):
    assert set(RELEASED["flags"][command]) - set(surface.flags(command)) == set()


@pytest.mark.parametrize("function", RELEASED["functions"])
def test_functions(function):
    """A later release may add keyword-only parameters that have defaults."""
    then, now = RELEASED["functions"][function], surface.parameters(function)
    assert function in kernels.__all__
    assert [p for p in now if p in then or not (p.startswith("*") and "=" in p)] == then


def test_switches():
    assert surface.switches().keys() >= RELEASED["switches"].keys()
    assert not _switches.PLUGIN.default  # A feature may become the default, but never the plugin.
    assert _switches.TUNING.variable == _tuning.VARIABLE == "SGLANG_MM_RESIDENT_TUNING"


@pytest.mark.parametrize(
    ("name", "sha256", "command", "flags", "output"),
    [
        (
            "accuracy_results_v1.jsonl",
            "872fe06be865",
            accuracy,
            ["mmmu", "--responses"],
            "correct: 2/3",
        ),
        (
            "accuracy_results_v2.jsonl",
            "9deaab516069",
            accuracy,
            ["gsm8k", "--responses"],
            "correct: 1/3",
        ),
        ("serving_results_v2.json", "641db8b2bd67", serving, ["--show"], "1.780"),
        ("serving_results_v1.json", "4ab9c05d1a40", serving, ["--show"], "ours / stock"),
    ],
)
def test_results_files(name, sha256, command, flags, output, tmp_path, capsys):
    path = shutil.copy(HERE.parent / "bench" / name, tmp_path)
    assert hashlib.sha256(Path(path).read_bytes()).hexdigest().startswith(sha256), (
        "keep it as released"
    )
    assert command([*flags, path]) == (name == "accuracy_results_v2.jsonl")  # it holds an error
    assert output in capsys.readouterr().out


def test_a_replay_of_version_3_opens_whole():
    path = HERE.parent / "bench" / "accuracy_results_v3.jsonl"
    assert hashlib.sha256(path.read_bytes()).hexdigest().startswith("abd753eccfa6")
    run = results.read(path)
    records = [each.model_dump(mode="json", exclude_defaults=True) for each in run.records.values()]
    assert [run.header.model_dump(), *records] == [*map(json.loads, path.read_text().splitlines())]
    assert accuracy(["compare", str(path), str(path), "--same"]) == 0


def test_tuning_table(tmp_path):
    table = {"mrope": {"heads=32/8 size=128 rotary=128 neox 16-bit norm": {"warps": 4}}}
    (path := tmp_path / "t.json").write_text(
        json.dumps({"version": 1, "gpu": "", "kernels": table})
    )
    assert _tuning.load(str(path)) == table
