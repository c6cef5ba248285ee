"""`python -m sglang_mm_resident.launch_server`: SGLang's server and flags, with our hooks on."""

import os
import sys
from importlib.metadata import version

from sglang_mm_resident import __version__, _launch, _switches
from sglang_mm_resident._errors import LaunchError

__all__: list[str] = []


def _switches_help() -> str:
    lines = [f"\nsglang-mm-resident {__version__} reads these environment variables:"]
    for switch in _switches.every():
        default = "" if switch.default is None else f" (default: {switch.default:d})"
        lines.append(f"  {switch.variable:<30}{switch.meaning}{default}")
    return "\n".join(lines)


def _serve(argv: list[str]) -> None:
    if not _launch.switch_on():
        print(
            f"sglang-mm-resident {__version__} is off ({_switches.PLUGIN.variable}=0): "
            "serving stock SGLang.",
            file=sys.stderr,
            flush=True,
        )
    sglang = _launch.load_sglang(argv)
    try:
        server_args = sglang.prepare_server_args(argv)
    except SystemExit as stop:
        if stop.code == 0:  # SGLang has printed its help
            print(_switches_help())
        raise
    try:
        sglang.run_server(server_args)
    finally:
        sglang.kill_process_tree(os.getpid(), include_parent=False)


if __name__ == "__main__":
    try:
        if "--version" in sys.argv[1:]:
            print(f"sglang-mm-resident {__version__} (SGLang {version('sglang')})")
        else:
            _serve(sys.argv[1:])
    except LaunchError as error:
        sys.exit(str(error))
