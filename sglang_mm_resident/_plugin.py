"""The entry points that SGLang calls in each of its processes. They do nothing unless asked."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from sglang_mm_resident import _switches

NAME = "mm_resident"
CPU_PLATFORM = "mm_resident_cpu"


def register() -> None:
    if not _switches.PLUGIN.on:
        return
    from sglang_mm_resident._srt.front import launch
    from sglang_mm_resident._srt.mixed import settings

    settings.register()
    seams = launch.seams()
    # The launcher and the detokenizer run no model, and need not import one.
    if "sglang.srt.managers.scheduler" in sys.modules:
        from sglang_mm_resident._srt import worker

        seams += worker.seams()
    for seam in seams:
        seam.register()


def cpu_platform() -> str | None:
    if _switches.PLUGIN.on:
        choose_platform(sys.argv[1:])
    if os.environ.get("SGLANG_PLATFORM") != CPU_PLATFORM:
        return None
    # SGLang's is_cuda() ignores the platform.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
    return "sglang_mm_resident._srt.front.cpu_platform:TorchCpuPlatform"


def choose_platform(argv: Sequence[str]) -> None:
    """Select our CPU platform for `--device cpu`, unless the user chose another."""
    chosen = os.environ.get("SGLANG_PLATFORM") or os.environ.get("SGLANG_USE_CPU_ENGINE") == "1"
    if not chosen and requested_device(argv) == "cpu":
        os.environ["SGLANG_PLATFORM"] = CPU_PLATFORM


def requested_device(argv: Sequence[str]) -> str | None:
    """SGLang picks its platform on import, long before its own parser runs."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--device", nargs="?")
    parser.add_argument("--config", nargs="?")
    flags, _ = parser.parse_known_args(argv)
    if flags.device or not flags.config:
        return flags.device
    try:
        config = yaml.safe_load(Path(flags.config).read_bytes())
    except (OSError, yaml.YAMLError):
        return None  # SGLang reads the file next, and reports the fault
    return config.get("device") if isinstance(config, dict) else None
