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
    """Where we serve images, keep SGLang's usual cache size. For some models it would choose 0,
    and with that a gigabyte of GPU memory for `cuda_ipc`, a transport that our pixels never take.
    """
    from sglang_mm_resident._srt.media.conflicts import why_not_settings
    from sglang_mm_resident._vision import options

    if why_not_settings(server_args, server_args, server_args.model_impl):
        return
    given = server_args.mm_process_config  # SGLang has yet to check its form
    images = given.get("image") if isinstance(given, dict) else None
    if not (isinstance(images, dict) and options.unknown(images)):
        os.environ.setdefault("SGLANG_VLM_CACHE_SIZE_MB", "100")


# Each half is imported only by the process that runs it, as either pulls in much of SGLang.
def front_seams() -> list[Seam]:
    if not MEDIA.on:
        return []
    from sglang_mm_resident._srt.media import packing, processor, schema, transport

    return [*processor.seams(), *transport.seams(), *packing.seams(), *schema.seams()]


def seams() -> list[Seam]:
    from sglang_mm_resident._srt.media import scheduler

    return scheduler.seams() if MEDIA.on else []


def prepare(runner: Any) -> None:
    from sglang_mm_resident._srt.media import scheduler

    scheduler.prepare(runner)
