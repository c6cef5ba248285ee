"""A script that prints this machine's accelerators as JSON."""

import contextlib
import json
from pathlib import Path

NO_GPU = "none"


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
