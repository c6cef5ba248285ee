"""The features and their parts, by their names in /server_info, and where each should serve."""

from typing import Literal, NamedTuple

from sglang_mm_resident import _switches
from sglang_mm_resident._switches import Switch

# The rules put these words in the reasons that a sound launch may give.
NEEDS_SGLANG_1 = "needs SGLang 1.0.1"
OWN_KERNEL = "has its own fused kernel"


def opt_in(switch: Switch) -> str:
    return f"it takes {switch.variable}=1"


class Feature(NamedTuple):
    name: str
    # It should serve if this is 1, and need not if it is 0.
    switch: Switch | None = None
    # Whether it should also serve with its switch unset, unless its reason holds an excuse.
    by_default: bool = False
    excuses: tuple[str, ...] = ()


FEATURES = (
    Feature("positions", by_default=True),
    Feature("media", _switches.MEDIA, True),
    Feature("media.ahead"),
    Feature("tower", _switches.TOWER, True),
    Feature("tower.graphs"),
    Feature("rotary", _switches.ROTARY, True, (OWN_KERNEL,)),
    Feature("rotary.fused_norm", _switches.FUSE_NORM),
    Feature("rotary.fused_kv", _switches.FUSE_KV),
    Feature("mixed", _switches.MIXED, True, (NEEDS_SGLANG_1, opt_in(_switches.MIXED))),
    Feature("shared", _switches.SHARED, True, (NEEDS_SGLANG_1,)),
    Feature("shared.decode", _switches.SHARED),
    Feature("moe", _switches.MOE),
)


class Verdict(NamedTuple):
    state: Literal["on", "off", "undecided"]
    why: str = ""
