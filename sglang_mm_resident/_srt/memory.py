"""Takes out of the KV cache's budget what we allocate after the cache is sized."""

from collections.abc import Callable

from sglang.srt.runtime_context import get_device, process_model_config

from sglang_mm_resident._families import FAMILIES
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._switches import MIXED, TOWER

# At 7B to 9B, the tower's graphs take about 0.4, and those of mixed steps 0.25.
_GRAPHS_GIB = {TOWER: 0.5, MIXED: 0.5}


def reserving(gib: Callable[[], float]) -> Seam:
    target = "sglang.srt.mem_cache.kv_cache_configurator.mm_runtime_reservation_gb"
    return Seam(target, lambda original, **options: original(**options) + gib())


def _for_graphs() -> float:
    ours = get_device().device == "cuda" and process_model_config().hf_config.model_type in FAMILIES
    return ours * sum(size for switch, size in _GRAPHS_GIB.items() if switch.on)


GRAPHS = reserving(_for_graphs)
