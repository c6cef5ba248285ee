"""The hardware and versions behind a measurement."""

import contextlib
import json
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil

from ..errors import BenchError, tail
from . import accelerator

NO_GPU = accelerator.NO_GPU
_PACKAGES = ("sglang-mm-resident", "sglang", "torch", "torch-npu", "triton", "transformers")


def describe() -> dict[str, str]:
    facts = _accelerator() | {
        "cpu": f"{_cpu_name()}, {os.cpu_count()} threads",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or "unknown"


def _accelerator() -> dict[str, str]:
    """Asks in a child process: a device context held here would take memory from the servers."""
    child = subprocess.run(
        [sys.executable, "-c", Path(accelerator.__file__).read_text()],
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise BenchError(f"torch cannot list this machine's devices:\n{tail(child.stderr)}")
    return json.loads(child.stdout.splitlines()[-1])
