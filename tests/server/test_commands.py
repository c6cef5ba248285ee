"""The soak test, as a user runs it. test_install.py runs the demo."""

import os
import subprocess
import sys

from tests.server.launching import TORCH
from tests.soak import BAD_INPUT


def run(servers, *command):
    servers.stop()
    done = subprocess.run(
        [sys.executable, "-m", *command], env=os.environ | TORCH, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_short_soak(servers):
    output = run(
        servers, "tests.soak", *("--requests", "200", "--family", "qwen3.5", "--pairs", "0")
    )
    assert all(kind in output for kind in ("aborted", *BAD_INPUT, "weight updates: 4"))
    assert output.endswith("faults: 0\n")
