"""Each patch turns its case from wrong to right, in a copy of the installed SGLang."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from bench.harness import checkpoint
from tests.server import ffmpeg
from tests.server.launching import TORCH
from tests.versions import NEWEST_VERSION, OLDEST_PATH, OLDEST_VERSION

ROOT = Path(__file__).parents[2]
INSTALLED = {NEWEST_VERSION: Path(sysconfig.get_path("purelib")), OLDEST_VERSION: OLDEST_PATH}


@pytest.mark.parametrize("version", INSTALLED)
def test_patches_fix_their_cases(version, tmp_path):
    patches = sorted((ROOT / "patches" / version).glob("*.patch"))
    names, copy = [patch.stem for patch in patches], tmp_path / "python"
    assert len(names) >= 4
    shutil.copytree(INSTALLED[version] / "sglang", copy / "sglang")
    env = os.environ | TORCH | ffmpeg.library_env()
    # The oldest has a dependency of its own beside it.
    env |= {"PYTHONPATH": f"{copy}:{INSTALLED[version]}", "SGLANG_PLATFORM": "mm_resident_cpu"}
    command = [sys.executable, "-m", "tests.patches.cases", checkpoint.build(tmp_path / "model")]

    def cases():
        done = subprocess.run([*command, *names], cwd=ROOT, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-6000:]
        return json.loads(done.stdout.splitlines()[-1])

    assert cases() == dict.fromkeys(names, False)
    for patch in patches:
        subprocess.run(["git", "apply", patch], cwd=tmp_path, check=True)
    assert cases() == dict.fromkeys(names, True)
