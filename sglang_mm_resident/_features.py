"""The features and their parts, by their names in /server_info, and where each should serve."""

from typing import Literal, NamedTuple

from sglang_mm_resident import _switches
from sglang_mm_resident._excuses import Excuse
from sglang_mm_resident._srt.known import STOCK_FIELDS
from sglang_mm_resident._switches import Switch

# Either feature's excuse may show that the model is of no family that we serve on this SGLang.
OTHER_FAMILY = {
    "media": (Excuse.NO_MEDIA, Excuse.OTHER_FAMILY, Excuse.NEEDS_SGLANG_1),
    "mixed": (Excuse.OTHER_FAMILY,),
}


class Feature(NamedTuple):
    name: str
    # It should serve if this is 1, and need not if it is 0.
    switch: Switch | None = None
    # Whether it should also serve with its switch unset, unless its reason is an excuse.
    by_default: bool = False
    excuses: tuple[Excuse, ...] = ()
    # Whether that holds only for a model of our families.
    by_family: bool = False
    # Why it may rightly leave one request or step to stock. Any other cause lies in the launch.
    passing_causes: tuple[str, ...] = ()


FEATURES = (
    # A prompt may bring the positions of its own decode steps.
    Feature(
        "positions", None, True, (Excuse.NO_MROPE, Excuse.IGNORES_DELTA), passing_causes=("decode",)
    ),
    Feature(
        "media",
        _switches.MEDIA,
        True,
        by_family=True,
        passing_causes=("audio", "preprocessed", "trusted_hashes"),
    ),
    Feature("media.ahead"),
    Feature("tower", _switches.TOWER, True, by_family=True),
    Feature("tower.graphs"),
    Feature(
        "rotary", _switches.ROTARY, True, (Excuse.OWN_KERNEL, Excuse.NO_MROPE, Excuse.OWN_ROTATION)
    ),
    Feature("rotary.fused_norm", _switches.FUSE_NORM),
    Feature("rotary.fused_kv", _switches.FUSE_KV),
    Feature("mixed", _switches.MIXED, True, (Excuse.NEEDS_SGLANG_1, Excuse.OPT_IN), True),
    Feature("shared", _switches.SHARED, True, (Excuse.NEEDS_SGLANG_1,)),
    Feature("shared.decode", _switches.SHARED, passing_causes=("rows",)),
    Feature("runs", _switches.RUNS, passing_causes=("memory", "rows", *STOCK_FIELDS)),
    Feature("attention", _switches.ATTENTION),
    Feature("moe", _switches.MOE),
    Feature("replicas"),
)


class Verdict(NamedTuple):
    state: Literal["on", "off", "undecided"]
    why: str = ""
