"""A second decode graph at a few batch sizes. A step that shares nothing replays stock's."""

import bisect
from collections.abc import Sequence
from typing import Any

from sglang_mm_resident._srt.shared.decode import Groups
from sglang_mm_resident.kernels._shared_attention.plan import MOST_ROWS

LABEL = "shared"
# Small steps are bound by reading the weights, so padding them to the next size is nearly free.
_SIZES = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)


class Variants:
    """SGLang's `AttentionGraphVariants`."""

    capture_labels = (None, LABEL)

    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    def select(self, forward_batch: Any) -> str | None:
        return LABEL if self._groups.active else None


def sizes_among(captured: Sequence[int]) -> list[int]:
    usable = [size for size in captured if size <= MOST_ROWS]
    if not usable:
        return []
    return sorted({usable[min(bisect.bisect_left(usable, n), len(usable) - 1)] for n in _SIZES})


def sharing(stock: type, groups: Groups) -> type:
    class SharingGraphRunner(stock):
        def capture(self) -> None:
            groups.forget()
            self._shared_sizes = sizes_among(self.capture_bs)
            self.attention_graph_variants = Variants(groups)
            self.attention_variant_sizes = frozenset(self._shared_sizes)
            super().capture()

        def _pad_to_bucket(self, raw_size: int, buckets: Sequence[int]) -> int:
            shares = groups.active and raw_size <= max(self._shared_sizes, default=0)
            return super()._pad_to_bucket(raw_size, self._shared_sizes if shares else buckets)

    return SharingGraphRunner
