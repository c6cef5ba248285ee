"""Start-up checks: each kernel runs on the worker's device beside its plain-torch twin."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch

from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._switches import Switch
from sglang_mm_resident.kernels._samples import Draw, Sample


class Mismatch(Exception):
    pass


@contextlib.contextmanager
def checking(kernel: str, switch: Switch, variant: object = "") -> Iterator[None]:
    """Any error in the block stops the launch, and names the switch that avoids the kernel."""
    try:
        yield
    except Exception as error:
        known = isinstance(error, Mismatch)
        fault = f"disagrees with its twin: {error}" if known else f"failed to run ({error!r})"
        raise LaunchError(
            f"The {kernel} kernel {fault}. Set {switch.variable}=0 to run SGLang's own code "
            f"instead, and please report this. {variant}"
        ) from error


def require_close(name: str, got: torch.Tensor, right: torch.Tensor, atol: float = 0) -> None:
    """Exact without `atol`. With it, floats may also be one rounding step apart."""
    step = torch.finfo(right.dtype).eps if atol and right.is_floating_point() else 0
    got, right = got.cpu().double(), right.cpu().double()
    if not torch.allclose(got, right, rtol=step, atol=atol):
        raise Mismatch(f"{name} differs by up to {(got - right).abs().max():.3g}")


def generator(device: torch.device | str = "cpu") -> torch.Generator:
    """One of our own leaves the server's random stream as it was."""
    return torch.Generator(device).manual_seed(0)


def check_samples(
    samples: Callable[[Draw], Iterable[Sample]],
    switch: Switch,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Runs each op on `device` and its twin on the CPU. That also compiles the op."""
    seeded = generator()

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=seeded, device="cpu").to(dtype)

    for name, op, twin, given, error in samples(draw):
        with checking(name, switch):
            moved = [x.to(device, copy=True) if torch.is_tensor(x) else x for x in given]
            for got, right in zip((op(*moved), *moved), (twin(*given), *given), strict=True):
                if isinstance(got, torch.Tensor) and isinstance(right, torch.Tensor):
                    require_close("a result", got, right, error)
