"""Reads SGLang's flags by name, so that a renamed flag stops a launch and is not taken as unset."""

from collections.abc import Iterable
from typing import Any

from sglang_mm_resident._errors import not_installed

# Each supported version lacks some of these.
_NOT_IN_EVERY_VERSION = frozenset(
    {
        "enable_pdmux",
        "enable_kv_cache_sharding",
        "training_free_loop",
        "enable_token_space_processor",
    }
)


def value(config: Any, name: str) -> Any:
    if not hasattr(config, name) and name not in _NOT_IN_EVERY_VERSION:
        raise not_installed(f"it has no flag {spelt(name)}")
    return getattr(config, name, None)


def first_set(config: Any, names: Iterable[str]) -> str | None:
    """A reason that names the first of these flags that is set. It reads them all."""
    found = [name for name in names if value(config, name)]
    return f"{spelt(found[0])} is set" if found else None


def spelt(name: str) -> str:
    return f"--{name.replace('_', '-')}"
