"""Makes a function of the tests an SGLang plugin, in servers given the returned environment."""

import os
from pathlib import Path


def installed(function, directory, env):
    metadata = directory / "test_plugin-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Name: test_plugin\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        f"[sglang.srt.plugins]\ntest_plugin = {function.__module__}:{function.__name__}\n"
    )
    path = (env.get("PYTHONPATH"), str(directory), str(Path(__file__).parents[2]))
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
