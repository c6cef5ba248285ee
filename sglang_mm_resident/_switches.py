"""The on/off switches. They are environment variables because those reach every worker."""

import os
from dataclasses import dataclass

_WORDS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


@dataclass(frozen=True)
class Switch:
    variable: str
    default: bool

    @property
    def on(self) -> bool:
        value = os.environ.get(self.variable, "").strip().lower()
        if not value:
            return self.default
        if value not in _WORDS:
            raise ValueError(f"{self.variable} must be 0 or 1, not {value!r}")
        return _WORDS[value]


PLUGIN = Switch("SGLANG_MM_RESIDENT", default=False)
ROTARY = Switch("SGLANG_MM_RESIDENT_ROTARY", default=True)
FUSE_NORM = Switch("SGLANG_MM_RESIDENT_FUSE_NORM", default=True)
FUSE_KV = Switch("SGLANG_MM_RESIDENT_FUSE_KV", default=True)
MIXED = Switch("SGLANG_MM_RESIDENT_MIXED", default=False)
MOE = Switch("SGLANG_MM_RESIDENT_MOE", default=False)

ALL = (PLUGIN, ROTARY, FUSE_NORM, FUSE_KV, MIXED, MOE)
