"""Every other test in this folder, again on the oldest SGLang."""

import os
import subprocess
import sys
from pathlib import Path

from tests.versions import OLDEST_ENV, OLDEST_PATH


def test_on_the_oldest_sglang():
    assert (OLDEST_PATH / "sglang").is_dir(), "`make test` installs it"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).parent, "--ignore", __file__],
        env=os.environ | OLDEST_ENV,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
