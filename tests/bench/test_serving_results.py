"""The results file, the rounds that fill it, and --show."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from bench.errors import BenchError
from bench.serving import machine, plan, results_file, rounds
from bench.serving.cli import main, parse
from bench.serving.presets import PRESETS
from bench.serving.results import Contender, Row

VERSION_1 = Path(__file__).with_name("serving_results_v1.json")


MEASUREMENT = results_file.read(VERSION_1).rows[0].measurement


def example(**setup):
    """A real comparison with its rows taken out."""
    found = results_file.read(VERSION_1)
    return found.model_copy(update={"rows": [], "setup": found.setup.model_copy(update=setup)})


def row_of(server, workload, seed, rate=None, **figures):
    measurement = MEASUREMENT.model_copy(update=figures)
    return Row(seed=seed, workload=workload.name, server=server.name, measurement=measurement)


def show(capsys, path, *flags):
    code = main(["--show", str(path), *flags])
    return code, *capsys.readouterr()


def test_a_version_1_file_opens_and_is_plotted(tmp_path, capsys):
    path = Path(shutil.copy(VERSION_1, tmp_path))
    code, out, _ = show(capsys, path)
    assert code == 0
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in out.splitlines()]
    assert [row[2] for row in rows if row[:1] in (["stock"], ["ours"])] == ["1,109", "898"]
    ratio = ["tokens/s", "ours / stock", "0.810", "5e-12 to 1e+11", "no measurable difference"]
    assert ratio in rows
    assert out.splitlines()[-1].startswith("Worst figure: ")
    assert Image.open(path.with_suffix(".png")).format == "PNG"
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_a_version_1_file_loses_nothing_on_its_way_to_version_3(tmp_path):
    old = json.loads(VERSION_1.read_text())
    results_file.write(tmp_path / "r.json", results_file.read(VERSION_1))
    new = json.loads((tmp_path / "r.json").read_text())
    assert (new["version"], new["machine"]) == (3, old["machine"])
    (workload,) = new["setup"]["workloads"]
    for field in ("preset", "prompts", "concurrency"):
        assert workload[field] == old["setup"][field]
    for field in ("model", "server_flags", "control", "dataset_sha256"):
        assert new["setup"][field] == old["setup"][field]
    sides = {"stock": "baseline", "ours": "candidate"}
    for number, each in enumerate(old["rounds"]):
        rows = new["rows"][2 * number : 2 * number + 2]
        assert (rows[0]["seed"], sides[rows[0]["server"]]) == (each["seed"], each["first"])
        assert all(row["measurement"] == each[sides[row["server"]]] for row in rows)


def kept(new, old):
    """`new`, without the keys that `old` lacks."""
    if isinstance(old, dict):
        return {key: kept(new[key], value) for key, value in old.items()}
    return [kept(*pair) for pair in zip(new, old, strict=True)] if isinstance(old, list) else new


def test_a_version_2_file_opens_whole(tmp_path):
    released = VERSION_1.with_name("serving_results_v2.json")
    old = json.loads(released.read_text())
    results_file.write(tmp_path / "r.json", results_file.read(released))
    new = json.loads((tmp_path / "r.json").read_text())
    assert kept(new, old) == old | {"version": 3}
    assert new["setup"]["workloads"][0]["route"] == "/generate"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_opens(tmp_path, encoding):
    path = tmp_path / "copy.json"
    path.write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert results_file.read(path) == results_file.read(VERSION_1)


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
        (_set("version", value=4), "has version 4"),
        (lambda text: "[" * 100_000, "is damaged, or is not JSON"),
        (_set("rounds", 0, "baseline", "output_throughput", value=1e308), "output_throughput"),
        (_set("rounds", 0, "baseline", "output_throughput", value=5e-324), "output_throughput"),
        (_set("rounds", 0, "baseline", "input_tokens", value=10**400), "input_tokens"),
        (_set("rounds", value=[]), "holds no round"),
        (_set("rounds", 1, "seed", value=1), "a round twice"),
        (_set("rounds", 1, "candidate", value=None), "neither a measurement nor a fault"),
        (_set("rounds", 0, "baseline", "mean_ttft_ms", value=0), "measurement.mean_ttft_ms"),
        (_set("rounds", 0, "baseline", "mean_ttft_ms", value=float("nan")), "mean_ttft_ms"),
        (_set("rounds", 0, "baseline", "mean_ttft_ms", value="1,5"), "mean_ttft_ms"),
        (_set("setup", "prompts", value=0), "0.prompts"),
        (_set("setup", "preset", value="huge"), "huge"),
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
    rounds.run(example(), 3, tmp_path / "r.json", row_of)
    saved = [(row.server, row.seed) for row in results_file.read(tmp_path / "r.json").rows]
    assert saved == [
        ("ours", 1),
        ("stock", 1),
        ("stock", 2),
        ("ours", 2),
        ("ours", 3),
        ("stock", 3),
    ]


@pytest.mark.parametrize("stop", [KeyboardInterrupt, BenchError])
def test_a_stopped_run_keeps_its_rows_and_resumes_after_them(tmp_path, stop):
    path = tmp_path / "r.json"

    def until_mid_round_2(server, workload, seed, rate):
        if (server.name, seed) == ("ours", 2):
            raise stop("stopped")
        return row_of(server, workload, seed)

    with pytest.raises(stop):
        rounds.run(example(), 3, path, until_mid_round_2)
    resumed = results_file.resume(path, example().setup)
    left = [(seed, server.name) for seed, _, server in rounds.remaining(resumed, 3)]
    assert (len(resumed.rows), left) == (3, [(2, "ours"), (3, "ours"), (3, "stock")])


def test_side_by_side_a_fault_costs_only_its_own_rows(tmp_path, capsys):
    path, short, chat = tmp_path / "r.json", PRESETS["short"], PRESETS["chat"]
    found = example(side_by_side=True, workloads=[short, chat])
    found.setup.servers += [Contender(name="tuned", stock=True, only=["chat"])]

    def tuned_is_dead(server, workload, seed, rate):
        if server.name == "tuned":
            raise BenchError("it did not start")
        return row_of(server, workload, seed, mean_ttft_ms=100.0 if server.stock else 40.0)

    rounds.run(found, 2, path, tuned_is_dead)
    code, out, _ = show(capsys, path)
    assert code == 2
    assert (out.count("FAILED: tuned: it did not start"), out.count("| 0.400 to 0.400")) == (1, 2)
    again = rounds.remaining(results_file.resume(path, found.setup), 2)
    assert [(workload.name, server.name) for _, workload, server in again] == [
        ("chat", "tuned")
    ] * 2


def test_a_share_is_of_what_stock_sustained_in_the_first_round(tmp_path):
    chat, rates = PRESETS["chat"], []

    def measure(server, workload, seed, rate):
        rates.append(rate)
        capacity = 30.0 * seed if server.stock else 99.0
        return row_of(server, workload, seed, generator={"request_throughput": capacity})

    found = example(workloads=[chat, chat.but(name="paced", share=0.8)])
    rounds.run(found, 2, tmp_path / "r.json", measure)
    assert rates == pytest.approx([None, None, 4, 4] * 2)  # chats of six requests


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    path = Path(shutil.copy(VERSION_1, tmp_path))

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        results_file.write(path, example())
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_only_the_same_comparison_resumes():
    setup = example().setup
    assert len(results_file.resume(VERSION_1, setup).rows) == 4
    setup.workloads = [setup.workloads[0].but(concurrency=8)]
    with pytest.raises(BenchError, match="concurrency was 32, and is now 8"):
        results_file.resume(VERSION_1, setup)


def test_a_server_with_other_features_on_does_not_resume(tmp_path):
    def measure(mixed):
        report = {"switches": {"SGLANG_MM_RESIDENT_MIXED": True}, "mixed": {"enabled": mixed}}
        return lambda server, *rest: row_of(server, *rest, mm_resident=report)

    path = tmp_path / "r.json"
    rounds.run(example(), 1, path, measure(False))
    rounds.run(results_file.resume(path, example().setup), 2, path, measure(False))
    with pytest.raises(BenchError, match="mixed was off, and is now on"):
        rounds.run(results_file.resume(path, example().setup), 3, path, measure(True))
    assert len(results_file.read(path).rows) == 4


def test_only_the_same_machine_resumes(tmp_path, capsys, monkeypatch):
    command = ["--model-path", "m", "--preset", "cpu", "--output", str(tmp_path / "r.json")]
    saved = results_file.read(VERSION_1)
    saved.setup = plan.setup_of(parse(command))
    results_file.write(tmp_path / "r.json", saved)
    monkeypatch.setattr(machine, "describe", lambda: saved.machine | {"sglang": "1.0.1"})
    assert main(command) == 2
    assert "sglang was '0.5.23', and is now '1.0.1'" in capsys.readouterr().err


@pytest.mark.parametrize("field", ["input_tokens", "output_tokens"])
@pytest.mark.parametrize("side_by_side", [False, True])
def test_a_round_of_unequal_work_counts_for_nothing(tmp_path, field, side_by_side):
    def measure(server, workload, seed, rate):
        return row_of(server, workload, seed, **{field: 7 + server.stock})

    found = example(side_by_side=side_by_side)
    with contextlib.nullcontext() if side_by_side else pytest.raises(BenchError, match="work"):
        rounds.run(found, 1, tmp_path / "r.json", measure)
    assert "different work on cpu: 8 and 7" in found.faults()[0]
    assert results_file.read(tmp_path / "r.json").comparisons() == []


@pytest.mark.parametrize(
    ("preset", "second", "field", "slack"),
    [
        ("video", "ours", "input_tokens", 4),  # two markers a clip
        ("json", "ours", "output_tokens", 50),
        ("varied", "ours", "output_tokens", 0),
        ("varied", "peer", "output_tokens", 0),
        ("varied", "peer", "input_tokens", 50),
    ],
)
def test_how_far_equal_work_may_differ(tmp_path, preset, second, field, slack):
    def counts(more):
        def measure(server, *rest):
            return row_of(server, *rest, **{field: 1000 + more * (server.name == "ours")})

        found = example(side_by_side=True, workloads=[PRESETS[preset]])
        if second == "peer":
            found.setup.servers[0] = Contender(name="peer", stock=False, peer=True)
        rounds.run(found, 1, tmp_path / "r.json", measure)
        return bool(found.comparisons())

    assert counts(slack) and not counts(slack + 1)
