import os
import subprocess
import sys

import pytest

from bench.harness.versions import NEWEST_VERSION, OLDEST_ENV, OLDEST_VERSION


@pytest.mark.parametrize(("version", "env"), [(NEWEST_VERSION, {}), (OLDEST_VERSION, OLDEST_ENV)])
def test_scheduler_suite(version, env, pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "tests/scheduler", "-q", "-p", "no:cacheprovider"],
        cwd=pytestconfig.rootpath,
        env=os.environ | env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-12000:] + done.stderr[-3000:]
    assert f"Tested on SGLang {version}" in done.stdout
