"""Installs our hooks through SGLang's registry, and proves that each one took hold."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_mm_resident._errors import not_installed


@dataclass(frozen=True)
class Seam:
    """A class of SGLang's that we replace, or a function that we wrap.

    A function hook is called as `hook(original, *args, **kwargs)`. `uses` names the target's
    parameters, or for a class its attributes, that the hook relies on.
    """

    target: str
    hook: Callable[..., Any]
    uses: tuple[str, ...] = ()

    def register(self) -> None:
        kind = HookType.REPLACE if isinstance(self.hook, type) else HookType.AROUND
        HookRegistry.register(self.target, self.hook, kind)

    def fault(self) -> str | None:
        """Why this seam is not in force in this process, or None if it is."""
        try:
            current = pkgutil.resolve_name(self.target)
        except (ImportError, AttributeError) as error:
            return f"{self.target} does not exist ({error})"
        if isinstance(self.hook, type):
            hooked = issubclass(current, self.hook)
            absent = [name for name in self.uses if not hasattr(self.hook.__base__, name)]
        else:
            hooked = _wraps(current, self.hook)
            absent = [n for n in self.uses if n not in inspect.signature(current).parameters]
        if absent:
            return f"{self.target} has no {', '.join(absent)}"
        return None if hooked else f"{self.target} was not hooked"


def _wraps(function: Any, hook: Callable[..., Any]) -> bool:
    """Walk the registry's wrappers, since another plugin may have wrapped or replaced ours."""
    while inspect.isfunction(function) or inspect.ismethod(function):
        called = inspect.getclosurevars(function).nonlocals
        if called.get("hook") is hook:
            return True
        function = called.get("original_fn")
    return False


def install(seams: Iterable[Seam]) -> None:
    for seam in seams:
        seam.register()
    HookRegistry.apply_hooks()


def faults(seams: Iterable[Seam]) -> list[str]:
    return [fault for seam in seams if (fault := seam.fault())]


def require(seams: Iterable[Seam]) -> None:
    if found := faults(seams):
        raise not_installed(*found)
