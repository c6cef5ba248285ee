"""`python -m sglang_mm_resident.launch_server`: SGLang's server and flags, with our hooks on."""

import os
import sys
from importlib.metadata import version

from sglang_mm_resident import __version__, _plugin, _switches
from sglang_mm_resident._errors import LaunchError, not_installed

__all__: list[str] = []


def _switches_help() -> str:
    lines = [f"\nsglang-mm-resident {__version__} reads these environment variables:"]
    for switch in _switches.every():
        default = "" if switch.default is None else f" (default: {switch.default:d})"
        lines.append(f"  {switch.variable:<30}{switch.meaning}{default}")
    return "\n".join(lines)


def _serve(argv: list[str]) -> None:
    if not os.environ.get(_switches.PLUGIN.variable, "").strip():
        os.environ[_switches.PLUGIN.variable] = "1"
    if not _plugin.wanted():
        print(
            f"sglang-mm-resident {__version__} is off ({_switches.PLUGIN.variable}=0): "
            "serving stock SGLang.",
            file=sys.stderr,
            flush=True,
        )
    _plugin.choose_platform(argv)

    # Importing SGLang picks the platform, so it has to come after the lines above.
    try:
        from sglang.launch_server import run_server
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import prepare_server_args
        from sglang.srt.utils import kill_process_tree
    except ImportError as error:
        raise not_installed(str(error)) from error

    load_plugins()
    if _switches.PLUGIN.on:
        from sglang_mm_resident._srt import seams
        from sglang_mm_resident._srt.front import launch

        seams.require(launch.seams())
    try:
        server_args = prepare_server_args(argv)
    except SystemExit as stop:
        if stop.code == 0:  # SGLang has printed its help
            print(_switches_help())
        raise
    try:
        run_server(server_args)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    try:
        if "--version" in sys.argv[1:]:
            print(f"sglang-mm-resident {__version__} (SGLang {version('sglang')})")
        else:
            _serve(sys.argv[1:])
    except LaunchError as error:
        sys.exit(str(error))
