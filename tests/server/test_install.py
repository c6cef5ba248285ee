"""Installed away from the checkout, the package serves and its tools run."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from bench.harness.judge import Judge
from bench.harness.prompts import Image, Prompt, Video
from sglang_mm_resident import __version__
from tests.server import client
from tests.server.launching import TORCH, TRITON

RESULTS = Path(__file__).parents[1] / "bench"


def uv(*args):
    command = [sys.executable, "-m", "uv", *map(str, args), "--offline", "--no-build-isolation"]
    done = subprocess.run([*command, "--no-cache"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def python(tmp_path, monkeypatch):
    """A new environment that borrows our dependencies, with the checkout out of its reach."""
    venv.create(home := tmp_path / "venv", symlinks=True)
    # A path file does not activate the editable install among them.
    (site,) = home.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return home / "bin" / "python"


def install(package, python):
    uv("pip", "install", "--python", python, "--no-deps", package)
    locate = [python, "-c", "import sglang_mm_resident as package; print(package.__file__)"]
    assert Path(subprocess.check_output(locate, text=True)).is_relative_to(python.parents[1])


def tool(python, *words, module=False, code=0):
    command = (
        [python, "-m", "sglang_mm_resident"] if module else [python.parent / "sglang-mm-resident"]
    )
    done = subprocess.run(
        [*command, *words], env=os.environ | TORCH, capture_output=True, text=True
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def check_tools(python, module=False):
    assert tool(python, "--version", module=module) == f"sglang-mm-resident {__version__}\n"
    assert "--url URL" in tool(python, "check", "--help", module=module)
    saved = shutil.copy(RESULTS / "serving_results_v1.json", ".")
    assert "ours / stock" in tool(python, "serving", "--show", saved, module=module)
    answers = RESULTS / "accuracy_results_v1.jsonl"
    assert "correct: 2/3" in tool(python, "accuracy", "mmmu", "--responses", answers, module=module)
    assert subprocess.run([python, "-c", "import bench"], capture_output=True).returncode


def check_replay(python, server):
    """The README's commands. test_serving.py runs them on stock, and on wrong positions."""
    prompts = Prompt("Look:", Image(56, 84, 23), "?"), Prompt(Video(56, 56, 2), "And this?")
    bodies = [{"messages": prompt.messages(), "max_tokens": 3} for prompt in prompts]
    Path("requests.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    for run in ("a", "again", "b"):
        replay = f"accuracy replay requests.jsonl --port {server.port} --output {run}.jsonl"
        assert "replies: 2" in tool(python, *replay.split())
    compare = ("accuracy", "compare", "a.jsonl", "b.jsonl", "--floor", "again.jsonl", "--check")
    assert "identical replies of A and B: 2/2" in tool(python, *compare)

    header, first, *rest = map(json.loads, Path("b.jsonl").read_text().splitlines())
    first["logprobs"][-1][str(first["tokens"][-1])] -= 1
    Path("b.jsonl").write_text("\n".join(map(json.dumps, (header, first, *rest))))
    assert "1 of B's replies differ by more than rounding" in tool(python, *compare, code=1)


def test_an_editable_install_has_the_tools(python, pytestconfig):
    uv("pip", "install", "--python", python, "--no-deps", "--editable", pytestconfig.rootpath)
    check_tools(python)


def test_a_wheel_serves_in_bf16(python, servers, checkpoints, tmp_path, pytestconfig):
    uv("build", pytestconfig.rootpath, "--python", python, "--out-dir", tmp_path)
    install(*tmp_path.glob("*.whl"), python)
    check_tools(python)
    shipped = {path.stem for path in python.parents[1].glob("lib/*/*/*/_bench/*")}
    assert "serving" in shipped and "gpu_report" not in shipped
    assert "usage: sglang-mm-resident kernels" in tool(python, "kernels", "--help")
    server = servers("--dtype", "bfloat16", env=TRITON, python=python)
    client.check_together(server, Judge(checkpoints(), "bfloat16"))
    assert server.counters()["rotary"]["kernel_calls"]
    assert "Passed" in tool(python, "check", "--url", server.url)


def test_a_git_url_checks_a_qwen2_vl_server_and_serves_the_demo(
    python, servers, judges, pytestconfig
):
    install(f"git+{pytestconfig.rootpath.as_uri()}", python)
    server = servers(family="qwen2-vl")
    client.check_together(server, judges("qwen2-vl"))
    check_replay(python, server)
    servers.stop()
    check_tools(python, module=True)
    output = tool(python, "demo")
    assert output.count("ok: ") == 4 and '"stock_steps": 0' in output
