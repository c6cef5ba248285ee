"""The entry points that SGLang calls in each of its processes. They do nothing unless asked."""

import argparse
import logging
import multiprocessing
import os
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path

import yaml

from sglang_mm_resident import _switches
from sglang_mm_resident._errors import LaunchError, not_installed
from sglang_mm_resident._switches import CPU_PLATFORM

logger = logging.getLogger(__name__)

NAME = "mm_resident"


def register() -> None:
    if multiprocessing.parent_process() is None:
        for name, nearest in _switches.misspelt():
            logger.warning(
                "mm_resident: %s is not a switch, and is ignored. Is it %s?", name, nearest
            )
    if not wanted():
        return
    try:
        from sglang_mm_resident._srt.front import launch
        from sglang_mm_resident._srt.steps import settings

        settings.register()
        launch.register()
        # The launcher and the detokenizer run no model, and need not import one.
        if "sglang.srt.managers.scheduler" in sys.modules:
            from sglang_mm_resident._srt import seams, worker

            seams.register(worker.seams())
    except Exception as error:  # SGLang would log it and carry on, so raise what it does not catch.
        cause = error if isinstance(error, LaunchError) else not_installed(repr(error))
        raise SystemExit(str(cause)) from error


def wanted() -> bool:
    """Whether we are switched on. Exits if a setting would then defeat us without a word."""
    try:
        if not _switches.PLUGIN.on:
            return False  # A rollback works whatever else is wrong.
        _switches.values()
    except ValueError as error:
        sys.exit(str(error))
    if obstacle := _obstacle():
        sys.exit(obstacle)
    return True


def _obstacle() -> str | None:
    allowed = os.environ.get("SGLANG_PLUGINS")
    if allowed and NAME not in map(str.strip, allowed.split(",")):
        return f"SGLANG_PLUGINS={allowed} excludes our plugin: add {NAME}."
    platform = os.environ.get("SGLANG_PLATFORM")
    if platform and platform != CPU_PLATFORM:
        return (
            f"SGLANG_PLATFORM={platform} makes SGLang skip our plugin. Unset it: SGLang finds "
            "an installed platform by itself."
        )
    if not entry_points(group="sglang.srt.plugins", name=NAME):
        return (
            "sglang-mm-resident is importable but not installed, so SGLang's workers cannot "
            "find its plugin. Run `pip install .` in the checkout."
        )
    return None


def cpu_platform() -> str | None:
    if wanted():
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
