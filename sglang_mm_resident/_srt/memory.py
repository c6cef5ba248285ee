"""Takes out of the KV cache's budget what we allocate after the cache is sized."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_device, process_model_config

from sglang_mm_resident._families import FAMILIES
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._switches import MIXED, TOWER

RESERVATION = "sglang.srt.mem_cache.kv_cache_configurator.mm_runtime_reservation_gb"
# At 7B to 9B, the tower's graphs take about 0.4, and those of mixed steps 0.25.
_GRAPHS_GIB = {TOWER: 0.5, MIXED: 0.5}


def seams() -> list[Seam]:
    return [Seam(RESERVATION, _reserve_for_graphs)]


def _reserve_for_graphs(original: Callable[..., float], **options: Any) -> float:
    ours = get_device().device == "cuda" and process_model_config().hf_config.model_type in FAMILIES
    return original(**options) + ours * sum(gib for switch, gib in _GRAPHS_GIB.items() if switch.on)
