"""Runs SGLang's own load generator, as a user would."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sglang_mm_resident import _switches

from ..errors import BenchError, tail
from .presets import PRESETS
from .results import Setup


def module() -> str:
    """Its name in the installed SGLang, found without the seconds that importing SGLang takes."""
    sglang = find_spec("sglang")
    if sglang is None:
        raise BenchError("SGLang is not installed")
    folders = [os.path.join(root, "benchmark") for root in sglang.submodule_search_locations or ()]
    renamed = PathFinder.find_spec("server_traffic", folders)
    return f"sglang.benchmark.{'server_traffic' if renamed else 'serving'}"


def workload(setup: Setup, seed: int, dataset: Path | None) -> list[str]:
    preset = PRESETS[setup.preset]
    flags = [
        # The native route reports each prompt's length as the model saw it, and times every token.
        *("--backend", "sglang", *preset.traffic, "--apply-chat-template"),
        *("--num-prompts", str(setup.prompts), "--max-concurrency", str(setup.concurrency)),
        # A full batch, so that no kernel compiles while the clock runs.
        *("--warmup-requests", str(min(setup.concurrency, setup.prompts)), "--flush-cache"),
        *("--seed", str(seed)),
    ]
    if preset.output_tokens:
        flags += ["--random-output-len", str(preset.output_tokens)]
    if dataset:
        flags += ["--dataset-path", str(dataset)]
    return flags


def run(url: str, tokenizer: str, flags: list[str]) -> dict[str, Any]:
    """The generator's record of the run, with its per-request details."""
    with tempfile.TemporaryDirectory(prefix="serving-") as folder:
        record = Path(folder, "record.jsonl")
        command = [
            *(sys.executable, "-m", module(), *flags, "--base-url", url),
            *("--model", tokenizer, "--tokenizer", tokenizer, "--disable-tqdm"),
            *("--output-details", "--output-file", str(record)),
        ]
        finished = subprocess.run(
            command,
            env=os.environ | {_switches.PLUGIN.variable: "0"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if finished.returncode or not record.exists():
            raise BenchError(
                f"{module()} exited with code {finished.returncode}:\n{tail(finished.stdout)}"
            )
        return json.loads(record.read_bytes())
