import os
import subprocess
import sys

import pytest

from tests.versions import NEWEST_VERSION, OLDEST_ENV, OLDEST_VERSION


@pytest.mark.parametrize(
    ("version", "folder", "env"),
    [
        pytest.param(NEWEST_VERSION, "", {}, marks=pytest.mark.on_device),
        pytest.param(NEWEST_VERSION, "linear", {"RIG": "linear"}, marks=pytest.mark.on_device),
        (OLDEST_VERSION, "", OLDEST_ENV),
    ],
)
def test_scheduler_suite(version, folder, env, pytestconfig):
    chosen = pytestconfig.option.keyword
    options = ["-q", "-p", "no:cacheprovider", "-k", chosen]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", f"tests/scheduler/{folder}", *options],
        cwd=pytestconfig.rootpath,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    none_chosen = chosen and done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED
    assert done.returncode == 0 or none_chosen, done.stdout[-12000:] + done.stderr[-3000:]
    assert f"Tested on SGLang {version}" in done.stdout
