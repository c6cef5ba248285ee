"""Installed away from the checkout, the package serves."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.server import client


def uv(*args):
    command = [sys.executable, "-m", "uv", *map(str, args), "--offline", "--no-build-isolation"]
    done = subprocess.run([*command, "--no-cache"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_serves_from(source, servers, judge, tmp_path, monkeypatch, pytestconfig):
    venv.create(home := tmp_path / "venv", symlinks=True)
    python = home / "bin" / "python"
    # Borrow the dependencies. A path file does not activate the editable install among them.
    (site,) = home.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        uv("build", pytestconfig.rootpath, "--python", python, "--out-dir", tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        package = f"git+{pytestconfig.rootpath.as_uri()}"
    uv("pip", "install", "--python", python, "--no-deps", package)

    monkeypatch.chdir(tmp_path)
    locate = [python, "-c", "import sglang_mm_resident as package; print(package.__file__)"]
    assert Path(subprocess.check_output(locate, text=True)).is_relative_to(site)
    server = servers(python=python)
    client.check(server, judge, client.ONE_IMAGE)
    client.assert_nothing_left_to_stock(server)
