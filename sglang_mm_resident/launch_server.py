"""`python -m sglang_mm_resident.launch_server`: SGLang's server and flags, with our hooks on."""

import os
import sys
from importlib.metadata import entry_points

from sglang_mm_resident import _plugin, _switches
from sglang_mm_resident._errors import LaunchError, not_installed

__all__: list[str] = []


def _require_plugin_allowed() -> None:
    """Name each setting that would make SGLang skip our plugin without a word."""
    for switch in _switches.ALL:
        try:
            _ = switch.on
        except ValueError as error:
            raise LaunchError(str(error)) from error
    if not entry_points(group="sglang.srt.plugins", name=_plugin.NAME):
        raise LaunchError(
            "sglang-mm-resident is importable but not installed, so SGLang's workers cannot "
            "find its plugin. Run `pip install .` in the checkout."
        )
    allowed = os.environ.get("SGLANG_PLUGINS")
    if allowed and _plugin.NAME not in map(str.strip, allowed.split(",")):
        raise LaunchError(f"SGLANG_PLUGINS={allowed} excludes our plugin: add {_plugin.NAME}.")
    platform = os.environ.get("SGLANG_PLATFORM")
    if platform and platform != _plugin.CPU_PLATFORM:
        raise LaunchError(
            f"SGLANG_PLATFORM={platform} makes SGLang skip our plugin. Unset it: SGLang finds "
            "an installed platform by itself."
        )


def _serve(argv: list[str]) -> None:
    os.environ[_switches.PLUGIN.variable] = "1"
    _require_plugin_allowed()
    _plugin.choose_platform(argv)

    # Importing SGLang picks the platform, so it has to come after the lines above.
    try:
        from sglang.launch_server import run_server
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import prepare_server_args
        from sglang.srt.utils import kill_process_tree

        from sglang_mm_resident._srt import seams
        from sglang_mm_resident._srt.front import launch
    except ImportError as error:
        raise not_installed(str(error)) from error

    load_plugins()
    seams.require(launch.seams())
    server_args = prepare_server_args(argv)
    try:
        run_server(server_args)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    try:
        _serve(sys.argv[1:])
    except LaunchError as error:
        sys.exit(str(error))
