"""Runs `sglang-mm-resident check` as a user does, and reads its table."""

import os
import re
import subprocess
import sys

from tests.server.launching import TORCH


def run(*words, env=None):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SGLANG_MM_RESIDENT")}
    return subprocess.run(
        [sys.executable, "-m", "sglang_mm_resident", "check", *map(str, words)],
        env=inherited | TORCH | (env or {}),
        capture_output=True,
        text=True,
    )


def rows(output):
    """Each feature's (state, why)."""
    found = re.findall(r"^([a-z_.]+) {2,}(on|off|undecided)\b *(.*)$", output, re.MULTILINE)
    return {name: (state, why) for name, state, why in found}


def table(*words, env=None):
    done = run(*words, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return rows(done.stdout)
