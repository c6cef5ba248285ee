"""`sglang-mm-resident TOOL`: `check`, and those of bench/, which an install carries as `_bench`."""

import argparse
import runpy
import sys
from importlib.util import find_spec

from sglang_mm_resident import __version__
from sglang_mm_resident._check import cli as check

_NAME = "sglang-mm-resident"
_PACKAGE = "sglang_mm_resident._bench"
_TOOLS = {
    "demo": ("demo", "serve a model, and compare its replies with Transformers'"),
    "accuracy": ("accuracy", "compare servers' replies to your own requests, or to a benchmark"),
    "serving": ("serving", "compare throughput and latency with stock SGLang's"),
    "kernels": ("kernels", "compare our Triton kernels with their peers"),
    "checkpoint": ("harness.checkpoint", "write a tiny or a weightless model, offline"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog=_NAME,
        description="To serve, run python -m sglang_mm_resident.launch_server.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"{_NAME} {__version__}")
    tools = parser.add_subparsers(dest="tool", required=True)
    tools.add_parser("check", help="say which features a launch would get, or a server has")
    for name, (_, summary) in _TOOLS.items():
        tools.add_parser(name, help=summary)
    tool = parser.parse_args(sys.argv[1:2]).tool  # the rest is the tool's own
    if tool == "check":
        sys.exit(check.main(f"{_NAME} {tool}", sys.argv[2:]))
    if not find_spec(_PACKAGE):
        sys.exit("The tools come with an install: run `pip install .` in the checkout.")
    sys.argv[:2] = [f"{_NAME} {tool}"]
    try:
        runpy.run_module(f"{_PACKAGE}.{_TOOLS[tool][0]}", run_name="__main__")
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. The tools need `pip install '{_NAME}[bench]'`.")


if __name__ == "__main__":
    main()
