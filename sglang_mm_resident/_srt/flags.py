"""Reads SGLang's flags by name, so that a renamed flag stops a launch and is not taken as unset."""

from collections.abc import Iterable
from typing import Any

from sglang_mm_resident._errors import not_installed

_ONLY_IN_0 = ("enable_pdmux",)
_ONLY_IN_1 = ("training_free_loop", "enable_token_space_processor")


def is_sglang_1(config: Any) -> bool:
    """For the launcher, which must not import `compat` before the flags are resolved."""
    return any(hasattr(config, name) for name in _ONLY_IN_1)


def value(config: Any, name: str) -> Any:
    if not hasattr(config, name) and name not in (*_ONLY_IN_0, *_ONLY_IN_1):
        raise not_installed(f"it has no flag {spelt(name)}")
    return getattr(config, name, None)


def first_set(config: Any, names: Iterable[str]) -> str | None:
    """A reason that names the first of these flags that is set. It reads them all."""
    found = [name for name in names if value(config, name)]
    return f"{spelt(found[0])} is set" if found else None


def spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"
