"""Installed away from the checkout, the package serves."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.server import client
from tests.server.launching import TRITON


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
    return home / "bin" / "python"


def install(package, python):
    uv("pip", "install", "--python", python, "--no-deps", package)
    locate = [python, "-c", "import sglang_mm_resident as package; print(package.__file__)"]
    assert Path(subprocess.check_output(locate, text=True)).is_relative_to(python.parents[1])


def test_a_wheel_serves_in_bf16(python, servers, judge, tmp_path, pytestconfig):
    uv("build", pytestconfig.rootpath, "--python", python, "--out-dir", tmp_path)
    install(*tmp_path.glob("*.whl"), python)
    server = servers("--dtype", "bfloat16", env=TRITON, python=python)
    client.check_half_precision(server, judge, "bfloat16")
    assert server.counters()["rotary"]["kernel_calls"]


def test_a_git_url_serves_qwen2_vl(python, servers, judges, pytestconfig):
    install(f"git+{pytestconfig.rootpath.as_uri()}", python)
    client.check_together(servers(family="qwen2-vl", python=python), judges("qwen2-vl"))
