"""Faults of stock SGLang that we correct, one file for each."""

from typing import Any

from sglang_mm_resident._srt.seams import Seam


# Imported only in a scheduler process, as they pull in much of SGLang.
def seams() -> list[Seam]:
    from sglang_mm_resident._srt.fixes import (
        draft_media,
        embedding_flush,
        glm_ocr_merger,
        pooled_positions,
        prefill_deepstack,
        video_frame_attention,
    )

    fixes = draft_media, embedding_flush, glm_ocr_merger, pooled_positions, prefill_deepstack
    return [seam for fix in (*fixes, video_frame_attention) for seam in fix.seams()]


def prepare(runner: Any) -> None:
    from sglang_mm_resident._srt.fixes import draft_media

    draft_media.prepare(runner)
