"""Every other test in this folder, again on the newest SGLang."""

import os
import subprocess
import sys
from pathlib import Path

from bench.harness.versions import NEWEST_ENV, NEWEST_PATH


def test_on_the_newest_sglang():
    assert (NEWEST_PATH / "sglang").is_dir(), "`make test` installs it"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).parent, "--ignore", __file__],
        env=os.environ | NEWEST_ENV,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
