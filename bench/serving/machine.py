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

NO_GPU = "none"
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
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[__name__.count(".")],
        capture_output=True,
        text=True,
    )
    if child.returncode:
        raise BenchError(f"torch cannot list this machine's devices:\n{tail(child.stderr)}")
    return json.loads(child.stdout.splitlines()[-1])


def _ask_torch() -> dict[str, str]:
    import torch

    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type == "mps":
        return {"gpu": NO_GPU, "device": "cpu"}
    module = torch.get_device_module(device)
    names = [module.get_device_name(index) for index in range(module.device_count())]
    gpus = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    facts = {"gpu": gpus, "device": device.type}
    if runtime := torch.version.hip or torch.version.cuda:
        facts["hip" if torch.version.hip else "cuda"] = runtime
    with contextlib.suppress(OSError):
        facts["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    return facts


if __name__ == "__main__":
    print(json.dumps(_ask_torch()))
