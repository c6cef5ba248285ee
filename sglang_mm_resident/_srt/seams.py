"""Installs our hooks through SGLang's registry, and proves that each one took hold."""

import contextlib
import functools
import inspect
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sglang.srt.plugins import hook_registry
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sglang_mm_resident._errors import not_installed

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Seam:
    """A class of SGLang's that we replace, or a function that we wrap.

    A function hook is called as `hook(original, *args, **kwargs)`. `uses` names the target's
    parameters, or for a class its attributes, that the hook relies on.
    """

    target: str
    hook: Callable[..., Any]
    uses: tuple[str, ...] = ()

    def fault(self) -> str | None:
        """Why this seam is not in force in this process, or None if it is."""
        try:
            current = pkgutil.resolve_name(self.target)
        except (ImportError, AttributeError) as error:
            return f"{self.target} does not exist ({error})"
        if isinstance(self.hook, type):
            hooked = issubclass(current, self.hook)
            base = self.hook.__base__
            absent = [name for name in self.uses if not hasattr(base, name)]
            overrides = (name for name in self.uses if name in vars(self.hook))
            calls = {f".{n}": (getattr(self.hook, n), getattr(base, n, None)) for n in overrides}
        else:
            hooked = _wraps(current, self.hook)
            absent = [n for n in self.uses if n not in inspect.signature(current).parameters]
            calls = {"": (functools.partial(self.hook, None), current)}
        if absent:
            return f"{self.target} has no {', '.join(absent)}"
        if not hooked:
            return f"{self.target} was not hooked"
        for name, (ours, theirs) in calls.items():
            if callable(theirs) and not _takes(ours, signature := _signature(theirs)):
                return f"{self.target}{name} now takes ({', '.join(signature.parameters)})"
        return None


def _signature(function: Any) -> inspect.Signature:
    """A hook on a class method is given the class too."""
    return inspect.signature(getattr(function, "__func__", function))


def _takes(hook: Callable[..., Any], target: inspect.Signature) -> bool:
    """Whether the hook can be given every parameter, and gets each that it names by that name."""
    given = [p for p in target.parameters.values() if p.kind not in _VARIADIC]
    names, ours = [p.name for p in given], _signature(hook)
    for split in range(sum(p.kind is not p.KEYWORD_ONLY for p in given), -1, -1):
        with contextlib.suppress(TypeError):
            bound = ours.bind(*names[:split], **{name: name for name in names[split:]})
            return all(bound.arguments.get(name, name) == name for name in names)
    return False


def _wraps(function: Any, hook: Callable[..., Any]) -> bool:
    """Walk the registry's wrappers, since another plugin may have wrapped or replaced ours."""
    while inspect.isfunction(function) or inspect.ismethod(function):
        called = inspect.getclosurevars(function).nonlocals
        if hook in getattr(called.get("hook"), "hooks", [called.get("hook")]):
            return True
        function = called.get("original_fn")
    return False


class _Chain(NamedTuple):
    """Our hooks on one target, as one: the registry would warn every user of a second."""

    hooks: list[Callable[..., Any]]

    def __call__(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for hook in self.hooks:
            original = functools.partial(hook, original)
        return original(*args, **kwargs)


_hooked: set[str] = set()
_search_for_imports = hook_registry._propagate_patch


def _search_unless_our_method(original: Any, wrapped: Any, owner: Any) -> int:
    """The registry searches every module for imports of each target, which costs a launch 2 s."""
    name = f"{getattr(original, '__module__', '')}.{getattr(original, '__qualname__', '')}"
    our_method = isinstance(owner, type) and name in _hooked
    return 0 if our_method else _search_for_imports(original, wrapped, owner)


def register(seams: Iterable[Seam]) -> None:
    by_target = defaultdict(list)
    for seam in seams:
        by_target[seam.target].append(seam.hook)
    _hooked.update(by_target)
    hook_registry._propagate_patch = _search_unless_our_method
    for target, hooks in by_target.items():
        kind = HookType.REPLACE if isinstance(hooks[0], type) else HookType.AROUND
        HookRegistry.register(target, _Chain(hooks) if hooks[1:] else hooks[0], kind)


def install(seams: Iterable[Seam]) -> None:
    register(seams)
    HookRegistry.apply_hooks()


def faults(seams: Iterable[Seam]) -> list[str]:
    return [fault for seam in seams if (fault := seam.fault())]


def require(seams: Iterable[Seam]) -> None:
    if found := faults(seams):
        raise not_installed(*found)
