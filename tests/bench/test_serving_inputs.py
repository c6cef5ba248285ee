"""The command line, the presets and the ShareGPT file."""

import json
import os
import subprocess
import sys

import pytest

from bench.errors import BenchError
from bench.serving import machine, plan, rounds, sharegpt
from bench.serving.cli import main, parse
from bench.serving.presets import CHAT, NATIVE
from sglang_mm_resident import _switches
from tests.warm_start import COLD

MOE, FUSE_KV = _switches.MOE.variable, _switches.FUSE_KV.variable
MODEL = ["--model-path", "org/model"]
URLS = ["--stock-url", "127.0.0.1:1", "--ours-url", "http://127.0.0.1:2/v1/"]


@pytest.fixture(autouse=True)
def no_switches(monkeypatch):
    for switch in _switches.ALL:
        monkeypatch.delenv(switch.variable, raising=False)


def setup_of(*argv):
    return plan.setup_of(parse(argv))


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


def switches(*argv):
    return setup_of(*argv).servers[1].env


def test_the_default_workload():
    (found,) = setup_of(*MODEL).workloads
    assert (found.prompts, found.concurrency, parse(MODEL).rounds) == (512, 32, 6)
    assert (found.images, found.size) == (1, (1280, 720))
    assert (found.text_tokens, found.output_tokens) == (31, 256)


def test_a_presets_own_settings_beat_the_flags_and_media_flags_leave_text_alone():
    flags = ["--num-prompts", "9", "--image-count", "2", "--image-resolution", "100x300"]
    short, text = setup_of(*MODEL, *flags, "--preset", "short:num-prompts=5", "text").workloads
    assert (short.prompts, short.images, short.size) == (5, 2, (300, 100))
    assert (text.prompts, text.images) == (9, 0)


def test_a_preset_has_one_route_for_all_its_forms_and_servers():
    def routes(*argv):
        return [each.route for each in setup_of(*URLS, "--preset", "fanout", *argv).workloads]

    assert routes("album:form=json") == [NATIVE, CHAT]
    assert routes("fanout:stream=off") == routes("album", "--peer-url=127.0.0.1:3") == [CHAT] * 2


def test_a_share_of_capacity_brings_the_workload_that_measures_it():
    full, paced = setup_of(*MODEL, "--request-rate", "80%").workloads
    assert (full.name, full.concurrency, full.paced) == ("image-720p", 32, False)
    assert (paced.name, paced.concurrency, paced.share) == ("image-720p@80%", None, 0.8)
    (fixed,) = setup_of(*MODEL, "--request-rate", "7.5", "--max-concurrency", "64").workloads
    assert (fixed.rate, fixed.concurrency) == (7.5, 64)


def test_further_servers_have_their_own_flags_and_environment(monkeypatch):
    monkeypatch.setenv(FUSE_KV, "on")
    servers = ["--stock", "tuned:image-720p A=b=c --json '{\"k\": 1}'", "--ours", f"x {MOE}=true"]
    stock, _, tuned, other = setup_of(*MODEL, *servers).servers
    assert (stock.env, other.env, other.stock) == ({}, {FUSE_KV: "1", MOE: "1"}, False)
    assert (tuned.stock, tuned.only) == (True, ["image-720p"])
    assert (tuned.env, tuned.flags) == ({"A": "b=c"}, ["--json", '{"k": 1}'])


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["--preset", "short", "short"], "2 workloads have the name short"),
        (["--stock", "a", "--ours", "a"], "2 servers have the name a"),
        (["--ours", "stock"], "the name stock is for --stock"),
        (["--stock", "tuned:chat"], "limited to chat"),
        (["--preset", "short:only=ours/vllm"], "short is limited to vllm"),
        (["--preset", "text", "--image-count", "2"], "--image-count means nothing"),
        (["--preset", "short:video-frames=8"], "sends no such media"),
        (["--image-dir", __file__], "is not a folder"),
        (["--side-by-side", "--profile-server", "x"], "no server is named x"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(argv, cause):
    with pytest.raises(BenchError, match=cause):
        setup_of(*MODEL, *argv)


def test_other_flags_go_to_the_servers_and_the_cpu_preset_picks_the_cpu():
    assert setup_of("--tp", "2", *MODEL, "--rounds", "3").server_flags == ["--tp", "2"]
    assert setup_of(*MODEL, "--preset", "cpu").server_flags == ["--device", "cpu"]
    assert setup_of(*MODEL, "--preset", "cpu", "--device=npu").server_flags == ["--device=npu"]


def test_urls_are_normalised():
    assert [server.url for server in setup_of(*URLS).servers] == [
        "http://127.0.0.1:1",
        "http://127.0.0.1:2",
    ]


def test_switches(monkeypatch):
    assert switches(*MODEL, "--preset", "sharegpt") == {}
    monkeypatch.setenv(FUSE_KV, "on")
    monkeypatch.setenv(_switches.PLUGIN.variable, "1")
    assert switches(*MODEL) == {FUSE_KV: "1"}
    assert switches(*MODEL, "--control") == switches(*URLS) == {}
    monkeypatch.setenv(MOE, "0")
    assert switches(*MODEL, "--preset", "sharegpt") == {MOE: "0", FUSE_KV: "1"}
    monkeypatch.setenv(MOE, "maybe")
    with pytest.raises(BenchError, match=f"{MOE} must be 0 or 1"):
        setup_of(*MODEL)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "give --model-path"),
        (URLS[:2], "need --ours-url"),
        ([*URLS[2:], "--check"], "need --stock-url"),
        ([*MODEL, "--preset", "crops:form=beam"], "'beam' is not one of greedy"),
        ([*MODEL, "--output-len", "9-4"], "at least 9"),
        ([*URLS, "--tp", "2"], "take no SGLang flags: --tp 2"),
        (["--stock-url", "30000"], "must look like"),
        ([*MODEL, "--port=30000"], "leave out --port"),
        ([*MODEL, "--rounds", "0"], "at least 1"),
        ([*MODEL, "--rounds", "1", "--check"], "at least 2 rounds"),
        ([*MODEL, "--dataset-path", "x.json"], "for --preset sharegpt"),
        ([*MODEL, "--output", "plot.png"], "must end in .json"),
        ([*MODEL, "--preset", "huge"], "is not one of"),
        ([*MODEL, "--preset", "short:prompts=3"], "should set one of"),
        ([*MODEL, "--request-rate", "nan"], "must be above 0"),
        ([*MODEL, "--stock", "tuned --port 1"], "leave out --port"),
        ([*MODEL, "--stock", "A=1 --tp 2"], "needs a name"),
        ([*URLS, "--side-by-side"], "take no URLs"),
        (["--show", "r.json", "--rounds", "9"], "not rounds"),
    ],
)
def test_a_wrong_command_line_names_its_fault(capsys, argv, cause):
    with pytest.raises(SystemExit, match="2"):
        parse(argv)
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_faults_show_before_a_server_starts(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(machine, "describe", lambda: {"gpu": machine.NO_GPU})
    monkeypatch.setattr(rounds, "run", lambda *_: pytest.fail("went on to measure"))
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
        env = os.environ | COLD | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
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
