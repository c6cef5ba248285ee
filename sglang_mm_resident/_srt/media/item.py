"""Our kind of SGLang's media item, whose feature is uint8 frames and not patches."""

from collections.abc import Iterable
from typing import Any

from sglang_mm_resident._vision.runner import Piece, PieceKey
from sglang_mm_resident.kernels._patchify import PatchSpec

_FIELD = "mm_resident"


def mark(spec: PatchSpec) -> dict[str, Any]:
    """For `model_specific_data`. A flat list survives each of SGLang's serialisers."""
    return {
        _FIELD: [spec.patch, spec.merge, spec.temporal, int(spec.raster), *spec.mean, *spec.std]
    }


def is_ours(item: Any) -> bool:
    return _FIELD in item.model_specific_data


def pieces_of(items: Iterable[Any], start: int, stop: int) -> list[Piece]:
    """Those of our items that lie between these two tokens of their prompt."""
    pieces = []
    for item in filter(is_ours, items):
        spans, video = item.offsets, item.is_video()
        if spans[-1][1] < start or spans[0][0] >= stop:
            continue
        patch, merge, temporal, raster, *numbers = item.model_specific_data[_FIELD]
        spec = PatchSpec(
            patch, merge, temporal, tuple(numbers[:3]), tuple(numbers[3:]), bool(raster)
        )
        tokens = spans[0][1] + 1 - spans[0][0]
        if video and len(spans) == 1:
            tokens //= int(item.video_grid_thw[0, 0])
        # A span holds one step of a clip, or all of them.
        firsts = (first for begin, last in spans for first in range(begin, last + 1, tokens))
        for step, first in enumerate(firsts):
            inside = max(start - first, 0), min(stop - first, tokens)
            if inside[0] < inside[1]:
                key = PieceKey(item.identity, step, video)
                pieces.append(Piece(key, item.feature, spec, first, tokens, *inside))
    return pieces
