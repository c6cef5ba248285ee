"""The command line, the presets and the ShareGPT file."""

import json
import os
import subprocess
import sys

import pytest

from bench.errors import BenchError
from bench.serving import commands, generator, machine, sharegpt
from bench.serving.cli import main, parse
from sglang_mm_resident import _switches

MOE, FUSE_KV = _switches.MOE.variable, _switches.FUSE_KV.variable
MODEL = ["--model-path", "org/model"]
URLS = ["--stock-url", "127.0.0.1:1", "--ours-url", "http://127.0.0.1:2/v1/"]


@pytest.fixture(autouse=True)
def no_switches(monkeypatch):
    for switch in _switches.ALL:
        monkeypatch.delenv(switch.variable, raising=False)


def setup_of(*argv):
    return commands.setup_of(parse(argv))


def conversations(count):
    return [
        {
            "id": str(number),
            "conversations": [
                {"from": "human", "value": f"Is café {number} open?"},
                {"from": "gpt", "value": "Yes" + "!" * number},
                {"from": "human", "value": "Thanks"},
            ],
        }
        for number in range(count)
    ]


def test_the_default_workload():
    flags = " ".join(generator.workload(setup_of(*MODEL), seed=3, dataset=None))
    assert {flag.strip() for flag in flags.split("--")} >= {
        *("num-prompts 512", "random-input-len 31", "random-output-len 256"),
        *("random-range-ratio 1", "image-resolution 720p", "image-count 1"),
        *("max-concurrency 32", "apply-chat-template", "flush-cache", "seed 3"),
    }


def test_other_flags_go_to_the_servers_and_the_cpu_preset_picks_the_cpu():
    assert setup_of("--tp", "2", *MODEL, "--rounds", "3").server_flags == ["--tp", "2"]
    assert setup_of(*MODEL, "--preset", "cpu").server_flags == ["--device", "cpu"]
    assert setup_of(*MODEL, "--preset", "cpu", "--device=npu").server_flags == ["--device=npu"]


def test_urls_are_normalised():
    assert list(setup_of(*URLS).urls.values()) == ["http://127.0.0.1:1", "http://127.0.0.1:2"]


def test_switches(monkeypatch):
    assert setup_of(*MODEL, "--preset", "sharegpt").switches == {MOE: True}
    monkeypatch.setenv(FUSE_KV, "on")
    monkeypatch.setenv(_switches.PLUGIN.variable, "1")
    assert setup_of(*MODEL).switches == {FUSE_KV: True}
    assert setup_of(*MODEL, "--control").switches == setup_of(*URLS).switches == {}
    monkeypatch.setenv(MOE, "0")
    assert setup_of(*MODEL, "--preset", "sharegpt").switches == {MOE: False, FUSE_KV: True}
    monkeypatch.setenv(MOE, "maybe")
    with pytest.raises(BenchError, match=f"{MOE} must be 0 or 1"):
        setup_of(*MODEL)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "give --model-path"),
        (URLS[:2], "give both"),
        ([*URLS, "--tp", "2"], "take no SGLang flags: --tp 2"),
        (["--stock-url", "30000"], "must look like"),
        ([*MODEL, "--port=30000"], "leave out --port"),
        ([*MODEL, "--rounds", "0"], "at least 1"),
        ([*MODEL, "--rounds", "1", "--check"], "at least 2 rounds"),
        ([*MODEL, "--dataset-path", "x.json"], "for --preset sharegpt"),
        ([*MODEL, "--output", "plot.png"], "must end in .json"),
        (["--show", "r.json", "--rounds", "9"], "not rounds"),
    ],
)
def test_a_wrong_command_line_names_its_fault(capsys, argv, cause):
    with pytest.raises(SystemExit, match="2"):
        parse(argv)
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_faults_show_before_a_server_starts(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(machine, "describe", lambda: {"gpu": machine.NO_GPU})
    monkeypatch.setattr(commands, "measure", lambda *_: pytest.fail("went on to measure"))
    (notes := tmp_path / "notes.json").write_text("my notes")
    for flags, cause in [
        (["--output", tmp_path / "r.json"], "no GPU. Use --preset cpu"),
        (["--preset", "cpu", "--output", notes], "is not JSON"),
        (["--preset", "cpu", "--output", notes / "r.json"], "cannot write"),
    ]:
        assert main([*MODEL, *map(str, flags)]) == 2
        assert cause in capsys.readouterr().err
    assert notes.read_text() == "my notes"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sharegpt_keeps_the_opening_exchanges(tmp_path, encoding):
    source, copy = tmp_path / "source.json", tmp_path / "copy.json"
    entries = [{"conversations": []}, *conversations(1), {"conversation": [{"value": "Hi"}]}]
    source.write_text(json.dumps(entries, ensure_ascii=False), encoding)
    sharegpt.prepare(source, copy, prompts=1)
    opening = [{"value": "Is café 0 open?"}, {"value": "Yes"}]
    assert json.loads(copy.read_text("ascii")) == [{"conversations": opening}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[{", "not one JSON list"),
        ("{}", "should be a JSON list"),
        (json.dumps([*conversations(2), {"messages": []}]), "entry 3 is not of the form"),
        ('[{"conversations": [{"value": null}, {"value": "x"}]}]', "entry 1"),
        (json.dumps(conversations(1)), "has 1 conversations with a reply, too few for 2"),
    ],
)
def test_a_faulty_sharegpt_file_names_its_fault(tmp_path, content, cause):
    (source := tmp_path / "source.json").write_text(content)
    with pytest.raises(BenchError, match=cause):
        sharegpt.prepare(source, tmp_path / "copy.json", prompts=2)


def test_sharegpt_comes_from_the_hub_by_default(tmp_path):
    def offline():
        command = [sys.executable, "-m", "bench.serving", *MODEL, "--preset", "sharegpt"]
        command += ["--output", str(tmp_path / "r.json")]
        env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
        return subprocess.run(command, env=env, capture_output=True, text=True).stderr

    assert "Give a local copy with --dataset-path" in offline()
    repo = tmp_path / "datasets--anon8231489123--ShareGPT_Vicuna_unfiltered"
    for name, content in {
        "refs/main": "0" * 40,
        f"snapshots/{'0' * 40}/ShareGPT_V3_unfiltered_cleaned_split.json": json.dumps(
            conversations(3)
        ),
    }.items():
        (repo / name).parent.mkdir(parents=True, exist_ok=True)
        (repo / name).write_text(content)
    assert "has 3 conversations" in offline()
