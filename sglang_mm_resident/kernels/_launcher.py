"""Makes an eager kernel call cheap: its checks and its arguments are worked out once, not per call.

Every layer of a step repeats one call on new tensors of the same layout, and a small kernel runs
for far less time than Python takes to check and launch it.
"""

from collections.abc import Callable
from typing import Any

import torch

from sglang_mm_resident.kernels import _backend

# Each token count is a layout of its own, so a server meets thousands in time.
_MOST_LAYOUTS = 1024


class Launch:
    """A Triton launch with everything fixed but its leading arguments, which are tensors or None.

    Every call must pass the same dtypes on the same device, which `PerLayout` sees to.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], *rest: Any, **options: Any) -> None:
        self._kernel, self._grid, self._rest, self._options = kernel, grid, rest, options
        self._named: list[Any] = []
        self._compiled: dict[tuple[int, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        # Triton compiles one kernel for each pattern of 16-byte alignment.
        alignment = tuple([address % 16 == 0 for address in addresses])
        direct = self._compiled.get(alignment)
        if direct is not None and not _backend.INTERPRETING:
            direct(*addresses, *self._rest, *self._named)
            return
        compiled = self._kernel[self._grid](*tensors, *self._rest, **self._options)
        # On ROCm, the size of a tensor's storage also selects the kernel, so Triton must choose.
        if compiled is not None and torch.version.hip is None:
            self._named = self._given_by_name(len(tensors) + len(self._rest))
            self._compiled[alignment] = compiled[(*self._grid, 1, 1)[:3]]

    def _given_by_name(self, by_position: int) -> list[Any]:
        """A compiled kernel takes all of its arguments by position."""
        later = self._kernel.params[by_position:]
        return [self._options.get(each.name, each.default) for each in later]


class PerLayout:
    """Runs `plan(*tensors)(*tensors)`, but calls `plan` once for each layout of the tensors.

    A layout is their shapes, strides, dtypes and devices. `plan` may look at nothing else, and
    what it returns must not keep the tensors.
    """

    def __init__(self, plan: Callable[..., Callable[..., None]]) -> None:
        self._plan = plan
        self._planned: dict[tuple[Any, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: Any) -> None:
        try:
            layout = tuple(
                [t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors]
            )
        except AttributeError:
            layout = ()  # not all are tensors, which `plan` is to refuse by name
        run = self._planned.get(layout)
        if run is None:
            if len(self._planned) >= _MOST_LAYOUTS:
                self._planned.clear()
            run = self._planned[layout] = self._plan(*tensors)
        run(*tensors)
