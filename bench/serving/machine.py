"""The hardware and versions behind a measurement."""

import contextlib
import json
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import psutil

NO_GPU = "none"
_PACKAGES = ("sglang-mm-resident", "sglang", "torch", "torch-npu", "triton", "transformers")


def describe() -> dict[str, str]:
    """Asks in a child process: a device context held here would take memory from the servers."""
    printed = subprocess.check_output([sys.executable, "-c", Path(__file__).read_text()])
    return json.loads(printed.splitlines()[-1])


def _accelerator() -> dict[str, str]:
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


def _host() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*\S)", info.read_text() if info.exists() else "")
    cpu = named[1] if named else platform.processor() or "unknown"
    facts = {
        "cpu": f"{cpu}, {os.cpu_count()} threads",
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


if __name__ == "__main__":
    print(json.dumps(_accelerator() | _host()))
