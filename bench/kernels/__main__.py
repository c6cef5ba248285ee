"""Times our Triton kernels beside their peers on a GPU. Without one, times MRoPE's torch twin."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from sglang_mm_resident.kernels import _backend, _tuning

from .. import command
from . import attention, moe, mrope, tower
from .report import Report

SUITES = {
    "mrope": mrope.measure,
    "moe": moe.measure,
    "tower": tower.measure,
    "attention": attention.measure,
    "shared": attention.measure_shared,
}
_TUNERS = {"mrope": mrope.tune, "moe": moe.tune}
JSON_VERSION = 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=command("kernels"), description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="default: all")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--tune", type=Path, metavar="FILE", help="write this GPU's best settings")
    args = parser.parse_args(argv)
    if _backend.INTERPRETING:
        parser.error("the kernels must be compiled: unset TRITON_INTERPRET")
    reports, on_gpu = {name: Report() for name in args.suite or SUITES}, torch.cuda.is_available()
    if args.tune:
        if not (on_gpu and args.tune.parent.is_dir()):
            parser.error("--tune needs a GPU, and a file in a folder that exists")
        table = dict(tune() for name, tune in _TUNERS.items() if name in reports)
        _tuning.save(args.tune, torch.cuda.get_device_name(), table)
        print(f"Serve with {_tuning.VARIABLE}={args.tune.resolve()}")
        return 0
    with contextlib.redirect_stdout(sys.stderr):  # peers log there
        for name, report in reports.items():
            if on_gpu or name == "mrope":
                SUITES[name](report)
            else:
                report.notes.append(f"{name} is timed only on a GPU.")
    print(_as_json(reports) if args.json else "\n\n".join(map(str, reports.values())))
    if not args.check:
        return 0
    if not (targets := [target for report in reports.values() for target in report.targets]):
        parser.error("--check: these suites have no target here. Most have targets only on a GPU")
    *others, worst = sorted(targets, key=lambda target: target.value / target.limit)
    print("", *others, f"worst: {worst}", sep="\n", file=sys.stderr if args.json else sys.stdout)
    return 0 if worst.met else 1


def _as_json(reports: dict[str, Report]) -> str:
    suites = {
        name: vars(report)
        | {"targets": [vars(each) | {"met": each.met} for each in report.targets]}
        for name, report in reports.items()
    }
    return json.dumps({"version": JSON_VERSION, "suites": suites}, indent=2)


if __name__ == "__main__":
    sys.exit(main())
