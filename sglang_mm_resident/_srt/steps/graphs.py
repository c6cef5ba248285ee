"""A second decode graph at a few batch sizes. A step that shares nothing replays stock's."""

import bisect
from collections.abc import Sequence
from typing import Any

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident.kernels._shared_attention.plan import MOST_ROWS

LABEL = "shared"
# Small steps are bound by reading the weights, so padding them to the next size is nearly free.
_SIZES = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)


class Variants:
    """SGLang's `AttentionGraphVariants`."""

    capture_labels = (None, LABEL)

    def select(self, forward_batch: Any) -> str | None:
        return LABEL if STATE[Runner].shares(mixed=False) else None


def sizes_among(captured: Sequence[int]) -> list[int]:
    usable = [size for size in captured if size <= MOST_ROWS]
    if not usable:
        return []
    return sorted({usable[min(bisect.bisect_left(usable, n), len(usable) - 1)] for n in _SIZES})


def sharing(stock: type) -> type:
    class SharingGraphRunner(stock):
        def capture(self) -> None:
            STATE[Runner].forget_groups()
            self._shared_sizes = sizes_among(self.capture_bs)
            self.attention_graph_variants = Variants()
            self.attention_variant_sizes = frozenset(self._shared_sizes)
            super().capture()

        def _pad_to_bucket(self, raw_size: int, buckets: Sequence[int]) -> int:
            fits = raw_size <= max(self._shared_sizes, default=0)
            shares = fits and STATE[Runner].shares(mixed=False)
            return super()._pad_to_bucket(raw_size, self._shared_sizes if shares else buckets)

    return SharingGraphRunner
