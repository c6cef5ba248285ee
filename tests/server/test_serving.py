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
from bench.harness.versions import NEWEST_ENV, NEWEST_VERSION
from bench.serving import commands, generator, guards, results, sharegpt
from bench.serving.cli import main, parse
from bench.serving.measure import measure
from tests.bench.test_serving_inputs import conversations
from tests.server.launching import TORCH

COMMAND = [sys.executable, "-m", "bench.serving"]


def urls(server):
    return ["--stock-url", server.url, "--ours-url", server.url]


def is_importing(launcher):
    return launcher.cpu_times().user > 0.3


def test_our_server_is_refused_as_stock(default_server, tmp_path, capsys):
    assert main([*urls(default_server), "--output", str(tmp_path / "r.json")]) == 2
    assert f"stock ({default_server.url}): it should be stock" in capsys.readouterr().err


def test_sharegpt_runs_and_insists_on_the_moe_kernel(default_server, tmp_path, monkeypatch):
    source, dataset = tmp_path / "source.json", tmp_path / "dataset.json"
    source.write_text(json.dumps(conversations(4)))
    sharegpt.prepare(source, dataset, prompts=4)
    args = parse([*urls(default_server), "--preset", "sharegpt", "--num-prompts", "4"])
    with pytest.raises(BenchError, match="our MoE kernel is off"):
        measure(commands.setup_of(args), dataset, "candidate", seed=1)

    monkeypatch.setenv("SGLANG_MM_RESIDENT_MOE", "0")
    measured = measure(commands.setup_of(args), dataset, "candidate", seed=1)
    assert (measured.output_tokens, measured.image_tokens) == (3 + 4 + 5 + 6, 0)  # a token a byte


def test_requests_that_the_server_rejects_are_an_error(default_server, checkpoints):
    setup = commands.setup_of(parse([*urls(default_server), "--preset=cpu", "--num-prompts=2"]))
    past_the_context = ["--random-output-len", "9000", "--warmup-requests", "0"]
    flags = generator.workload(setup, seed=1, dataset=None) + past_the_context
    record = generator.run(default_server.url, str(checkpoints()), flags)
    with pytest.raises(BenchError, match="2 of 2 requests failed"):
        guards.check_requests(setup, record)


def test_the_cpu_preset_stops_cleanly_and_resumes(servers, checkpoints, tmp_path):
    servers.stop()
    path = tmp_path / "r.json"
    command = [*COMMAND, "--model-path", checkpoints(), "--preset", "cpu", "--output", path]
    env = os.environ | TORCH
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as run:
        progress = "".join(takewhile(lambda line: "Round 2 of 4" not in line, run.stderr))
        assert path.exists(), progress
        while not (started := [p for p in psutil.Process(run.pid).children() if is_importing(p)]):
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.1)
        run.terminate()
        assert f"run again with --output {path}" in run.stderr.read()
    assert run.returncode == 130
    assert not any(process.is_running() for process in started)

    (only,) = results.read(path).rounds
    assert only.baseline.mm_resident is None
    assert only.candidate.mm_resident["active"]
    assert only.candidate.mm_resident["stock_steps"] == 0
    for side in (only.baseline, only.candidate):
        assert side.output_tokens == 64 * 64
        assert side.image_tokens == 64 * ((112 // 28) ** 2 + 2)

    again = subprocess.run([*command, "--rounds", "1"], env=env, capture_output=True, text=True)
    assert again.returncode == 0, again.stderr
    assert "ours / stock" in again.stdout
    assert results.read(path).rounds == [only]
    assert path.with_suffix(".png").exists()


def test_a_control_on_running_servers_of_the_newest_sglang(servers, tmp_path):
    """The stock server is our launcher's, rolled back."""
    server = servers(env=TORCH | NEWEST_ENV | {"SGLANG_MM_RESIDENT": "0"})
    assert "is off (SGLANG_MM_RESIDENT=0): serving stock SGLang" in server.log()
    info, path = server.info(), tmp_path / "r.json"
    assert "mm_resident" not in info and "mm_resident" not in info["internal_states"][0]
    flags = ["--control", "--preset", "cpu", "--rounds", "1", "--num-prompts", "4"]
    run = subprocess.run(
        [*COMMAND, *urls(server), *flags, "--output", path],
        env=os.environ | TORCH | NEWEST_ENV,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "stock again / stock" in run.stdout
    (only,) = results.read(path).rounds
    assert (only.candidate.sglang, only.candidate.image_tokens) == (NEWEST_VERSION, 4 * 18)
    assert server.process.poll() is None
