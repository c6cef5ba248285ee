"""`python -m bench.serving` on real servers. Nothing here depends on how fast they are."""

import json
import os
import subprocess
import sys
import time
from itertools import takewhile

import psutil
import pytest

from bench.errors import BenchError
from bench.harness.prompts import Image, Prompt
from bench.replay import Entry
from bench.serving import results_file, sharegpt
from bench.serving.cli import main
from bench.serving.measure import Loader
from bench.serving.presets import PRESETS
from bench.serving.results import Contender
from bench.serving.traffic import Traffic
from tests.bench.accuracy_stubs import accuracy
from tests.bench.test_serving_inputs import conversations
from tests.server import ffmpeg, plugins, saboteur
from tests.server.launching import TORCH
from tests.versions import NEWEST_VERSION, OLDEST_ENV

COMMAND = [sys.executable, "-m", "bench.serving"]
ROLLED_BACK = TORCH | OLDEST_ENV | {"SGLANG_MM_RESIDENT": "0"}
OURS = Contender(name="ours", stock=False)


def urls(server):
    return ["--stock-url", server.url, "--ours-url", server.url]


def is_importing(launcher):
    return launcher.cpu_times().user > 0.3


def test_our_server_is_refused_as_stock(default_server, tmp_path, capsys):
    assert main([*urls(default_server), "--output", str(tmp_path / "r.json")]) == 2
    assert f"stock ({default_server.url}): it should be stock" in capsys.readouterr().err


def loader_of(model, **sources):
    return Loader(Traffic(str(model), **sources), timeout=120)


def test_sharegpt_runs(default_server, checkpoints, tmp_path):
    source, dataset = tmp_path / "source.json", tmp_path / "dataset.json"
    source.write_text(json.dumps(conversations(4)))
    sharegpt.prepare(source, dataset, prompts=4)
    loader = loader_of(checkpoints(), sharegpt=dataset)
    load = default_server.url, PRESETS["sharegpt"].but(prompts=4), 1, None
    measured = loader.measure(OURS, *load).measurement
    assert (measured.output_tokens, measured.image_tokens) == (3 + 4 + 5 + 6, 0)  # a token a byte


def test_requests_that_the_server_rejects_are_an_error(default_server, checkpoints):
    past_the_context = PRESETS["cpu"].but(prompts=2, output_tokens=9000)
    with pytest.raises(BenchError, match="2 of 2 requests failed"):
        loader_of(checkpoints()).measure(OURS, default_server.url, past_the_context, 1, None)


def test_a_replayed_request_is_served_as_written(default_server, checkpoints):
    prompt = Prompt(Image(56, 56), "What is it?")
    body = {"messages": prompt.messages(), "max_tokens": 40, "stream": False}
    loader = loader_of(checkpoints(), replayed=[Entry("line 1", None, body)])
    measured = loader.measure(OURS, default_server.url, PRESETS["replay"], 1, None).measurement
    usage = default_server.post("/v1/chat/completions", body).json()["usage"]
    assert (measured.input_tokens, measured.output_tokens) == (usage["prompt_tokens"], 40)


def test_a_replayed_line_that_the_server_rejects_is_named(default_server, checkpoints):
    good = {"messages": Prompt("Hello").messages(), "max_tokens": 4}
    entries = [Entry("line 1", None, good), Entry("line 3", None, good | {"top_p": 7})]
    loader = loader_of(checkpoints(), replayed=entries)
    with pytest.raises(BenchError, match=r"1 of 2 requests failed.*line 3: .*top_p"):
        loader.measure(OURS, default_server.url, PRESETS["replay"].but(prompts=2), 1, None)


@pytest.mark.parametrize(("preset", "streams"), [("fanout", 32), ("rollouts", 16)])
def test_a_shared_prefix_is_counted(default_server, checkpoints, preset, streams):
    workload = PRESETS[preset].but(prompts=1, size=(448, 448), output_tokens=3)
    row = loader_of(checkpoints()).measure(OURS, default_server.url, workload, 1, None)
    assert (row.fault, row.measurement.output_tokens) == (None, 3 * streams)
    assert 1 <= row.measurement.generator["prefilled_over_distinct"] < streams


def test_a_run_that_restarts_its_servers_stops_cleanly(servers, checkpoints, tmp_path):
    servers.stop()
    path = tmp_path / "r.json"
    command = [*COMMAND, "--model-path", checkpoints(), "--preset", "cpu", "--output", path]
    command += ["--stock", "stock:text", "--preset", "text"]
    command += ["--num-prompts", "8"]
    env = os.environ | TORCH
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as run:
        progress = "".join(takewhile(lambda line: "ours, text" not in line, run.stderr))
        assert path.exists(), progress
        while not (started := [p for p in psutil.Process(run.pid).children() if is_importing(p)]):
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.1)
        run.terminate()
        assert f"run again with --output {path}" in run.stderr.read()
    assert run.returncode == 130
    assert not any(process.is_running() for process in started)
    (only,) = results_file.read(path).rows
    assert only.measurement.mm_resident["stock_steps"] == 0
    assert only.measurement.output_tokens == 8 * 64
    assert only.measurement.image_tokens == 8 * ((112 // 28) ** 2 + 2)


def test_side_by_side_on_the_newest_sglang(servers, checkpoints, tmp_path, capsys):
    servers.stop()
    path = tmp_path / "r.json"
    Image(300, 200).pixels().save(tmp_path / "photograph.png")
    command = [*COMMAND, "--model-path", checkpoints(), "--side-by-side", "--output", path]
    command += ["--preset", "cpu", "cpu:request-rate=80%", f"chat:image-dir={tmp_path}", "video"]
    command += ["--rounds=1", "--num-prompts=2", "--output-len=24", "--video-frames=4"]
    command += ["--image-resolution=336x336", "--stock", "broken:cpu --no-such-flag"]
    env = os.environ | TORCH | ffmpeg.library_env()
    run = subprocess.run(
        [*command, "--profile-server=ours"], env=env, capture_output=True, text=True
    )
    assert run.returncode == 2, run.stderr
    found = results_file.read(path)
    (fault,) = found.faults()
    assert fault.startswith("broken: it did not start")
    assert "--no-such-flag" in (tmp_path / "r-logs/broken.log").read_text()
    assert list(tmp_path.glob("r-logs/ours-profile-*/*.trace.json*")), run.stderr

    ours = {each.workload.name: each.rounds[0].candidate for each in found.comparisons()}
    picture = (336 // 28) ** 2  # and two markers
    assert {name: each.image_tokens for name, each in ours.items()} == {
        "cpu": 2 * (picture + 2),
        "cpu@80%": 2 * (picture + 2),
        "chat": 2 * sum(range(1, 7)) * (picture + 2),
        "video": 2 * (2 * picture + 2),
    }
    assert ours["cpu"].sglang == NEWEST_VERSION
    assert "| video" in run.stdout

    capsys.readouterr()
    assert (main(["--show", str(path)]), capsys.readouterr().out) == (2, run.stdout)
    assert path.with_suffix(".png").exists()


def test_a_control_on_running_servers_resumes(servers, tmp_path, capsys):
    """The stock server is our launcher's, rolled back."""
    server = servers(env=ROLLED_BACK)
    assert "is off (SGLANG_MM_RESIDENT=0): serving stock SGLang" in server.log()
    info, path = server.info(), tmp_path / "r.json"
    assert "mm_resident" not in info and "mm_resident" not in info["internal_states"][0]
    command = [*urls(server), "--control", "--preset=cpu", "--num-prompts=4", "--output", str(path)]
    assert main([*command, "--rounds=1"]) == 0
    first = results_file.read(path).rows
    assert main([*command, "--rounds=2"]) == 0
    assert "stock again / stock" in capsys.readouterr().out
    rows = results_file.read(path).rows
    assert (rows[:2], [row.measurement.image_tokens for row in rows]) == (first, [4 * 18] * 4)
    assert server.process.poll() is None


def test_a_replay_tells_wrong_positions_from_right_ones(servers, tmp_path):
    """It stands here to share the stock server above. The saboteur wrongs only 196 x 196 images."""
    for name, size in (("right", 168), ("wrong", 196)):
        prompts = [Prompt("Look:", Image(size, size, seed), "What is it?") for seed in range(3)]
        bodies = [{"messages": each.messages(), "max_tokens": 16} for each in prompts]
        (tmp_path / name).write_text("\n".join(map(json.dumps, bodies)))

    sabotaged = plugins.installed(saboteur.shift_one_delta, tmp_path, TORCH)
    runs = {"stock": ROLLED_BACK, "again": ROLLED_BACK, "ours": sabotaged, "plain": sabotaged}
    for run, env in runs.items():
        for name in ("right", "wrong"):
            flags = ["--port", servers(env=env).port, "--output", tmp_path / f"{name}.{run}"]
            flags += ["--extra-body", '{"logprobs": false}'] * (run == "plain")
            assert accuracy("replay", tmp_path / name, *flags).code == 0

    def check(name, run="ours"):
        stock, ours, again = (tmp_path / f"{name}.{each}" for each in ("stock", run, "again"))
        return accuracy("compare", stock, ours, "--floor", again, "--check")

    assert (check("right", "plain").code, check("wrong", "plain").code) == (0, 1)
    right, wrong = check("right"), check("wrong")
    assert (right.code, right.last) == (0, "no difference beyond rounding"), right.out
    assert "identical replies of A and B: 3/3" in right.out
    assert wrong.code == 1, wrong.out
    assert wrong.last == "3 of B's replies differ by more than rounding explains"
