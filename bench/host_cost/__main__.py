"""python -m bench.host_cost [--check] [--json]"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from tabulate import tabulate

from ..harness.versions import OLDEST_ENV, OLDEST_PATH
from ..targets import Target
from . import __doc__ as summary

Row = dict[str, Any]
# Ours ties with stock within the noise of two medians, or within about 1% of the step's GPU time:
# on an H200 a 7B model decodes in 5 ms, and prefills a 720p image in 22.
_TIE_FACTOR = 1.25
_TIE_MICROSECONDS = {"decode": 50, "speculative": 50}
_PREFILL_TIE_MICROSECONDS = 220
_MAX_GROWTH = 2


def targets(rows: list[Row]) -> Iterator[Target]:
    alone = {(r["sglang"], r["step"]): r["ours_us"] for r in rows if r["batch"] == 1}
    for row in rows:
        name = f"SGLang {row['sglang']} {row['step']} at batch {row['batch']}"
        ours, stock = row["ours_us"], row["stock_us"]
        unnoticed = _TIE_MICROSECONDS.get(row["step"], _PREFILL_TIE_MICROSECONDS)
        tie = max(_TIE_FACTOR, 1 + unnoticed / stock)
        yield Target(f"{name}, time / stock's", ours / stock, tie)
        # On a CPU the host also does the kernel's work, which grows with the batch.
        on_gpu = row["device"] != "cpu"
        if on_gpu and row["step"] in ("decode", "speculative") and row["batch"] == 1024:
            growth = ours / alone[row["sglang"], row["step"]]
            yield Target(f"{name}, time / its time at batch 1", growth, _MAX_GROWTH)


def _time_version(env: dict[str, str]) -> list[Row]:
    command = [sys.executable, "-m", f"{__package__}.timing"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def _print_table(rows: list[Row]) -> None:
    print("\nSGLang {sglang}, device {device}, backend {backend}".format(**rows[0]))
    table = [
        (r["step"], r["batch"], r["stock_us"], r["ours_us"], r["stock_us"] / r["ours_us"])
        for r in rows
    ]
    headers = ("step", "batch", "stock us", "ours us", "stock / ours")
    print(tabulate(table, headers, "github", floatfmt=".1f"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=summary)
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    args = parser.parse_args()
    rows = []
    for env in [{}, OLDEST_ENV] if OLDEST_PATH.exists() else [{}]:
        rows += (timed := _time_version(env))
        if not args.json:
            _print_table(timed)
    if args.json:
        print(json.dumps({"version": 1, "rows": rows}))
    if args.check:
        worst, *others = sorted(targets(rows), key=lambda target: target.margin)
        lines = [str(target) for target in others if not target.met] + [f"worst: {worst}"]
        print(*lines, sep="\n", file=sys.stderr if args.json else sys.stdout)
        sys.exit(not worst.met)


if __name__ == "__main__":
    main()
