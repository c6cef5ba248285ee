"""Resident media: each image or clip is identified, decoded, uploaded and encoded once.

The front process (`processor`) sends uint8 pixels and a key. The scheduler (`steps`) looks the
key up in its store, and touches the pixels only if it misses. It never replies, so eviction and
retraction need no messages.
"""

import os
from typing import Any

from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._switches import MEDIA


def before_resolving(server_args: Any) -> None:
    """Keep SGLang's usual cache size. For Qwen3-VL on Hopper it would choose 0, and with that a
    gigabyte of GPU memory in the front process, for a transport that our pixels never take.
    """
    if MEDIA.on and not server_args.encoder_only:
        os.environ.setdefault("SGLANG_VLM_CACHE_SIZE_MB", "100")


# Each half is imported only by the process that runs it, as either pulls in much of SGLang.
def front_seams() -> list[Seam]:
    if not MEDIA.on:
        return []
    from sglang_mm_resident._srt.media import processor, transport

    return [*processor.seams(), *transport.seams()]


def seams() -> list[Seam]:
    from sglang_mm_resident._srt.media import scheduler

    return scheduler.seams() if MEDIA.on else []


def prepare(runner: Any) -> None:
    from sglang_mm_resident._srt.media import scheduler

    scheduler.prepare(runner)
