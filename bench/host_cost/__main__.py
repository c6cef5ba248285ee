"""python -m bench.host_cost [--check] [--json]"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from tabulate import tabulate

from ..harness.versions import NEWEST_ENV, NEWEST_PATH
from . import __doc__ as summary

Row = dict[str, Any]
_DECODE_SPEEDUPS = {32: 7, 1024: 200}
_MAX_GROWTH = 2


class Target(NamedTuple):
    margin: float  # under 1 is a miss
    text: str


def targets(rows: list[Row]) -> Iterator[Target]:
    alone = {(r["sglang"], r["step"]): r["ours_us"] for r in rows if r["batch"] == 1}
    for row in rows:
        name = f"SGLang {row['sglang']} {row['step']} at batch {row['batch']}"
        speedup = row["stock_us"] / row["ours_us"]
        wanted = _DECODE_SPEEDUPS.get(row["batch"], 1) if row["step"] == "decode" else 1
        yield Target(speedup / wanted, f"{name}: {speedup:.2f}x stock's speed (target {wanted}x)")
        if row["step"] in ("decode", "speculative") and row["batch"] == 1024:
            growth = row["ours_us"] / alone[row["sglang"], row["step"]]
            text = f"{name}: {growth:.2f}x its time at batch 1 (limit {_MAX_GROWTH}x)"
            yield Target(_MAX_GROWTH / growth, text)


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
    for env in [{}, NEWEST_ENV] if NEWEST_PATH.exists() else [{}]:
        rows += (timed := _time_version(env))
        if not args.json:
            _print_table(timed)
    if args.json:
        print(json.dumps({"version": 1, "rows": rows}))
    if args.check:
        worst, *others = sorted(targets(rows))
        for target in others:
            if target.margin < 1:
                print("missed:", target.text)
        print("worst:", worst.text)
        sys.exit(worst.margin < 1)


if __name__ == "__main__":
    main()
