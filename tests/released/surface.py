"""Describes the public surface. A release's own description is kept beside this file.

To record one: `python -m tests.released.surface > tests/released/VERSION.json`.
"""

import argparse
import contextlib
import inspect
import json
import runpy
import warnings
from unittest import mock

from sglang_mm_resident import _switches, kernels

# Those that the user docs show. The tools for contributors may change.
COMMANDS = (
    "accuracy",
    "demo",
    "gpu_report",
    "harness.checkpoint",
    "kernels",
    "serving",
)


class _Parsing(BaseException):
    pass


def _stop(parser, *args, **kwargs):
    raise _Parsing(parser)


def _flags(parser, command):
    for action in parser._actions:
        if isinstance(action.choices, dict) and action.nargs == argparse.PARSER:
            for name, subparser in action.choices.items():
                yield from _flags(subparser, f"{command} {name}")
            continue
        for flag in action.option_strings:
            values = action.choices or ["" if action.nargs == 0 else "VALUE"]
            yield from (f"{command} {flag} {value}".strip() for value in values)


def flags(command):
    """Each way to use a flag of `python -m bench.COMMAND`, stopped when it is about to parse."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(argparse.ArgumentParser, "parse_known_args", _stop))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # runpy's, for a module that other tests have imported
        try:
            runpy.run_module(f"bench.{command}", run_name="__main__")
        except _Parsing as parsing:
            found = _flags(parsing.args[0], "")
    return sorted(flag for flag in found if not flag.endswith(("-h", "--help")))


def parameters(function):
    """In order, without annotations, and with a * before those that are keyword-only."""
    return [
        "*" * (p.kind is p.KEYWORD_ONLY) + str(p.replace(annotation=p.empty))
        for p in inspect.signature(getattr(kernels, function)).parameters.values()
    ]


def switches():
    return {switch.variable: switch.default for switch in _switches.ALL}


if __name__ == "__main__":
    surface = {
        "flags": {command: flags(command) for command in COMMANDS},
        "functions": {function: parameters(function) for function in kernels.__all__},
        "switches": switches(),
    }
    print(json.dumps(surface, indent=1))
