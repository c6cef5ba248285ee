"""The switches. They are environment variables because those reach every worker."""

import difflib
import os
from collections.abc import Iterator
from dataclasses import dataclass

CPU_PLATFORM = "mm_resident_cpu"  # as a value of SGLANG_PLATFORM

_WORDS = dict.fromkeys(("1", "true", "on", "yes", "y"), True)
_WORDS |= dict.fromkeys(("0", "false", "off", "no", "n"), False)


@dataclass(frozen=True)
class Switch:
    variable: str
    default: bool
    meaning: str = ""

    @property
    def on(self) -> bool:
        value = os.environ.get(self.variable, "").strip().lower()
        if not value:
            return self.default
        if value not in _WORDS:
            raise ValueError(f"{self.variable} must be 0 or 1, not {value!r}")
        return _WORDS[value]

    value = on

    @property
    def asked_for(self) -> bool:
        """Whether the user turned it on, as opposed to its default."""
        return self.on and bool(os.environ.get(self.variable, "").strip())


@dataclass(frozen=True)
class Number:
    variable: str
    default: int | None
    meaning: str

    @property
    def value(self) -> int | None:
        value = os.environ.get(self.variable, "").strip()
        if value and not value.isdecimal():
            raise ValueError(f"{self.variable} must be a whole number, not {value!r}")
        return int(value) if value else self.default


@dataclass(frozen=True)
class File:
    variable: str
    meaning: str
    default = None

    @property
    def value(self) -> str | None:
        return os.environ.get(self.variable) or None


PLUGIN = Switch("SGLANG_MM_RESIDENT", False, "Everything. Our launcher sets it, unless it is 0")
ROTARY = Switch("SGLANG_MM_RESIDENT_ROTARY", True, "Our rotation kernel")
FUSE_NORM = Switch("SGLANG_MM_RESIDENT_FUSE_NORM", True, "The q/k norm in that kernel")
FUSE_KV = Switch("SGLANG_MM_RESIDENT_FUSE_KV", True, "The KV write in that kernel")
MIXED = Switch("SGLANG_MM_RESIDENT_MIXED", True, "Prefill in small pieces inside decode steps")
MOE = Switch("SGLANG_MM_RESIDENT_MOE", True, "The SiLU + FP8 kernel for MoE layers")
MEDIA = Switch("SGLANG_MM_RESIDENT_MEDIA", True, "Each image decoded, uploaded and encoded once")
TOWER = Switch("SGLANG_MM_RESIDENT_TOWER", True, "The vision tower's fused kernels and graphs")
SHARED = Switch("SGLANG_MM_RESIDENT_SHARED", True, "A shared prefix prefilled and read once")
RUNS = Switch("SGLANG_MM_RESIDENT_RUNS", True, "Several decode steps for each visit of the host")
ATTENTION = Switch("SGLANG_MM_RESIDENT_ATTENTION", True, "Our attention, which fits in any graph")

ALL = (PLUGIN, ROTARY, FUSE_NORM, FUSE_KV, MIXED, MOE, MEDIA, TOWER, SHARED, RUNS, ATTENTION)

TUNING = File("SGLANG_MM_RESIDENT_TUNING", "A table of kernel settings tuned for this GPU")
STORE_MB = Number("SGLANG_MM_RESIDENT_STORE_MB", None, "Device memory for embeddings, in MiB")
RUN_STEPS = Number("SGLANG_MM_RESIDENT_RUN_STEPS", 64, "The most steps in a run")

# Those that are not on or off.
SETTINGS: tuple[Number | File, ...] = (TUNING, STORE_MB, RUN_STEPS)


def every() -> tuple[Switch | Number | File, ...]:
    return (*ALL, *SETTINGS)


def values() -> dict[str, bool | int | str | None]:
    """What was asked for, or None. Raises ValueError for the first that has no valid value."""
    return {
        switch.variable: switch.value if os.environ.get(switch.variable, "").strip() else None
        for switch in every()
    }


def misspelt() -> Iterator[tuple[str, str]]:
    """Each variable that looks like ours but is not, with the nearest that is."""
    known = [switch.variable for switch in every()]
    for name in sorted(os.environ):
        if name.upper().startswith(PLUGIN.variable) and name not in known:
            yield name, difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)[0]
