"""The results file, the rounds that fill it, and --show."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from bench.errors import BenchError
from bench.serving import results, rounds
from bench.serving.cli import main

VERSION_1 = Path(__file__).with_name("serving_results_v1.json")


def example(**setup):
    """A real comparison with its rounds taken out, and one of its measurements."""
    found = results.read(VERSION_1)
    changes = {"rounds": [], "setup": found.setup.model_copy(update=setup)}
    return found.model_copy(update=changes), found.rounds[0].baseline


def show(capsys, path, *flags):
    code = main(["--show", str(path), *flags])
    return code, *capsys.readouterr()


def test_a_version_1_file_opens_and_is_plotted(tmp_path, capsys):
    path = Path(shutil.copy(VERSION_1, tmp_path))
    code, out, _ = show(capsys, path)
    assert code == 0
    row = next(line for line in out.splitlines() if line.startswith("| Output throughput"))
    cells = [cell.strip() for cell in row.split("|")[2:-1]]
    assert cells == ["1,108.62", "897.52", "0.810", "5e-12 to 1e+11", "no measurable difference"]
    assert out.splitlines()[-1].startswith("Worst figure: ")
    assert Image.open(path.with_suffix(".png")).format == "PNG"
    assert path.read_bytes() == VERSION_1.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_opens(tmp_path, encoding):
    path = tmp_path / "copy.json"
    path.write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert results.read(path) == results.read(VERSION_1)


def _set(*place, value):
    def damage(text):
        node = document = json.loads(text)
        for key in place[:-1]:
            node = node[key]
        node[place[-1]] = value
        return json.dumps(document)

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:900], "is damaged, or is not JSON"),
        (lambda text: "", "is damaged, or is not JSON"),
        (lambda text: "[]", "not a results file"),
        (_set("format", value="other"), "not a results file"),
        (_set("version", value=2), "has version 2"),
        (_set("rounds", value=[]), "holds no round"),
        (_set("rounds", 1, "seed", value=1), "a round twice"),
        (_set("rounds", 1, "candidate", value=None), "at rounds.1.candidate"),
        (_set("rounds", 0, "baseline", "mean_ttft_ms", value=0), "baseline.mean_ttft_ms"),
        (_set("rounds", 0, "baseline", "mean_ttft_ms", value=float("nan")), "mean_ttft_ms"),
        (_set("rounds", 0, "baseline", "mean_ttft_ms", value="1,5"), "mean_ttft_ms"),
        (_set("setup", "prompts", value=0), "setup.prompts"),
    ],
)
def test_a_damaged_file_names_its_fault(tmp_path, capsys, damage, cause):
    path = tmp_path / "damaged.json"
    path.write_text(damage(VERSION_1.read_text()))
    code, out, err = show(capsys, path)
    assert (code, out) == (2, "")
    assert cause in err
    assert str(path) in err


def test_a_missing_file_is_named(tmp_path, capsys):
    code, _, err = show(capsys, tmp_path / "absent.json")
    assert code == 2
    assert "absent.json: No such file" in err


def test_the_order_alternates_and_each_round_has_its_own_prompts(tmp_path):
    fresh, measurement = example()
    calls = []

    def measure(side, seed):
        calls.append((side, seed))
        return measurement.model_copy(update={"mean_ttft_ms": float(len(calls))})

    rounds.run(fresh, 3, tmp_path / "r.json", measure)
    ours, stock = "candidate", "baseline"
    assert calls == [(ours, 1), (stock, 1), (stock, 2), (ours, 2), (ours, 3), (stock, 3)]
    saved = results.read(tmp_path / "r.json").rounds
    figures = [(r.first, r.baseline.mean_ttft_ms, r.candidate.mean_ttft_ms) for r in saved]
    assert figures == [(ours, 2, 1), (stock, 3, 4), (ours, 6, 5)]


@pytest.mark.parametrize("stop", [KeyboardInterrupt, BenchError])
def test_a_stopped_run_keeps_its_rounds_and_resumes_after_them(tmp_path, stop):
    path, (fresh, measurement) = tmp_path / "r.json", example()

    def until_mid_round_2(side, seed):
        if (side, seed) == ("candidate", 2):
            raise stop
        return measurement

    with pytest.raises(stop):
        rounds.run(fresh, 3, path, until_mid_round_2)
    assert len(results.read(path).rounds) == 1

    seeds = []
    resumed = results.resume(path, example()[0])
    rounds.run(resumed, 3, path, lambda side, seed: seeds.append(seed) or measurement)
    assert seeds == [2, 2, 3, 3]
    assert [r.first for r in results.read(path).rounds] == ["candidate", "baseline", "candidate"]


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = Path(shutil.copy(VERSION_1, tmp_path))

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        results.write(path, example()[0])
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_only_the_same_comparison_on_the_same_machine_resumes():
    with pytest.raises(BenchError, match="concurrency was 32, and is now 8"):
        results.resume(VERSION_1, example(concurrency=8)[0])
    upgraded = example()[0]
    upgraded.machine["sglang"] = "1.0.1"
    with pytest.raises(BenchError, match=r"sglang was '0\.5\.23', and is now '1\.0\.1'"):
        results.resume(VERSION_1, upgraded)


@pytest.mark.parametrize("field", ["input_tokens", "output_tokens"])
def test_a_round_of_unequal_work_is_not_saved(tmp_path, field):
    fresh, measurement = example()
    sides = {"baseline": measurement, "candidate": measurement.model_copy(update={field: 7})}
    with pytest.raises(BenchError, match="different work"):
        rounds.run(fresh, 1, tmp_path / "r.json", lambda side, seed: sides[side])
    assert not (tmp_path / "r.json").exists()
