"""Flags and environments for the servers under test."""

from sglang_mm_resident._switches import ATTENTION, MIXED, RUNS
from tests.versions import OLDEST_ENV
from tests.warm_start import SGLANG

CPU = ("--device", "cpu")
TORCH = {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
# On a busy machine, uvicorn would restart a tokenizer worker that is still importing SGLang.
TORCH["SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT"] = "300"
TRITON = TORCH | {"TRITON_INTERPRET": "1"}
OLDEST = TRITON | OLDEST_ENV
AS_ON_A_GPU = TORCH | {switch.variable: "1" for switch in (ATTENTION, MIXED, RUNS)}
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
SGLANG_SERVE = (SGLANG, "serve")
