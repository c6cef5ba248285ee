"""Compiles what a wrapper would launch, for a GPU that this machine need not have.

    (launch,) = capture(lambda: wrapper(*cpu_or_meta_tensors))
    ptx = launch.compile("sm_90").asm["ptx"]

The wrapper's real arguments go through Triton's own binder, so the kernel gets the alignment
hints and specialisations of a real launch.
"""

import math
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from sglang_mm_resident.kernels import _backend
from sglang_mm_resident.kernels._chip import Chip

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
CHIPS = {
    "sm_80": Chip(108, 32, capability=80),
    "sm_89": Chip(58, 32, capability=89),
    "sm_90": Chip(132, 32, early_launch=True),
    "sm_100": Chip(148, 32, early_launch=True, capability=100),
    "gfx942": Chip(304, 64, amd=True),
}

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def programs(self) -> int:
        if not callable(self.grid):
            return math.prod(self.grid)
        named = dict(zip(self.kernel.arg_names, self.args, strict=False))
        return math.prod(self.grid(named | self.kwargs))

    def variant(self, target: str) -> str:
        """Equal for two launches exactly when one compiled kernel serves both."""
        _, _, specialisation, options = self._bind(target)
        return repr((self.kernel.fn.__qualname__, specialisation, sorted(options.items())))

    def compile(self, target: str) -> Any:
        """Triton's CompiledKernel: `.asm` has the PTX and cubin, or the AMDGCN and hsaco."""
        backend, *bound = self._bind(target)
        options, *source = self.kernel._pack_args(backend, self.kwargs, *bound)
        return triton.compile(
            ASTSource(self.kernel, *source), target=TARGETS[target], options=vars(options)
        )

    def _bind(self, target: str) -> tuple[Any, ...]:
        if isinstance(self.kernel, InterpretedFunction):
            raise RuntimeError("cannot compile under TRITON_INTERPRET: use without_interpreter()")
        backend = make_backend(TARGETS[target])
        binder = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        return backend, *binder(*self.args, **self.kwargs)


def capture(call: Callable[[], object]) -> list[Launch]:
    """Runs `call`, recording its Triton launches in place of running them."""
    launches = []

    def record(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        launches.append(Launch(kernel, grid, args, kwargs))

    with (
        mock.patch.object(JITFunction, "run", record),
        mock.patch.object(InterpretedFunction, "run", record),
        # Sends our own wrappers down their Triton path, whatever the tensors' device, and
        # keeps them from launching a compiled kernel directly.
        mock.patch.object(_backend, "INTERPRETING", True),
    ):
        call()
    return launches


def without_interpreter(function: Callable[..., T], *args: Any) -> T:
    """Calls a module-level function in a fresh process, where kernels can be compiled."""
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(function, *args).result()
