"""Times our Triton kernels beside their peers on a GPU. Without one, times the torch twins.

A suite is a module with `measure() -> Report`, and maybe `tune() -> {kernel: {shape: settings}}`.
"""

import argparse
import contextlib
import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from sglang_mm_resident.kernels import _backend, _tuning

from .. import command
from .report import Report

SUITES = ("mrope", "moe", "tower", "attention", "shared")
JSON_VERSION = 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if _backend.INTERPRETING:
        parser.error("the kernels must be compiled: unset TRITON_INTERPRET")
    if args.tune and not torch.cuda.is_available():
        parser.error("--tune times the kernels, so it needs a GPU")
    if args.tune and not Path(args.tune).parent.is_dir():
        parser.error(f"--tune: {Path(args.tune).parent} is not a directory")
    # Peers log to standard output.
    with contextlib.redirect_stdout(sys.stderr):
        names = args.suite or SUITES
        suites = {name: importlib.import_module(f".{name}", __package__) for name in names}
        if args.tune:
            _tune(list(suites.values()), args.tune)
            return 0
        reports = {name: suite.measure() for name, suite in suites.items()}
    print(_as_json(reports) if args.json else "\n\n".join(map(str, reports.values())))
    if not args.check:
        return 0
    targets = [target for report in reports.values() for target in report.targets]
    if not targets:
        parser.error("--check: these suites have targets only on a GPU")
    *others, worst = sorted(targets, key=lambda target: -target.margin)
    print("", *others, f"worst: {worst}", sep="\n", file=sys.stderr if args.json else sys.stdout)
    return 0 if worst.met else 1


def _parser() -> argparse.ArgumentParser:
    summary = __doc__.splitlines()[0]
    parser = argparse.ArgumentParser(prog=command("kernels"), description=summary)
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--tune", metavar="FILE", help="write this GPU's best launch settings")
    return parser


def _tune(suites: list[ModuleType], path: str) -> None:
    tunable = [suite for suite in suites if hasattr(suite, "tune")]
    table = {kernel: shapes for suite in tunable for kernel, shapes in suite.tune().items()}
    _tuning.save(path, torch.cuda.get_device_name(), table)
    print(f"Serve with {_tuning.VARIABLE}={Path(path).resolve()}")


def _as_json(reports: dict[str, Report]) -> str:
    suites = {
        name: {
            "tables": report.tables,
            "targets": [vars(target) | {"met": target.met} for target in report.targets],
            "notes": report.notes,
        }
        for name, report in reports.items()
    }
    return json.dumps({"version": JSON_VERSION, "suites": suites}, indent=2)


if __name__ == "__main__":
    sys.exit(main())
