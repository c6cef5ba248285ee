"""Flags and environments for the servers under test."""

import sysconfig

from bench.harness.versions import OLDEST_ENV

CPU = ("--device", "cpu")
TORCH = {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
# On a busy machine, uvicorn would restart a tokenizer worker that is still importing SGLang.
TORCH["SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT"] = "300"
TRITON = TORCH | {"TRITON_INTERPRET": "1"}
OLDEST = TRITON | OLDEST_ENV
TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
SGLANG_SERVE = (f"{sysconfig.get_path('scripts')}/sglang", "serve")
