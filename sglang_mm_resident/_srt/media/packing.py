"""Serialises a request of many images in a thread. SGLang would do so on the event loop."""

import asyncio
import pickle
import weakref
from collections.abc import Awaitable, Callable
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.managers import mm_utils

from sglang_mm_resident._srt.media.item import is_ours
from sglang_mm_resident._srt.seams import Seam

_FEW_ITEMS = 64


class Packed(list[Any]):
    """Empty in this process. It arrives as the request's items."""

    def __init__(self, request: Any) -> None:
        super().__init__()
        items = mm_utils.wrap_shm_features(request).mm_inputs.mm_items
        links = [one.feature for one in items if isinstance(one.feature, mm_utils.ShmPointerMMData)]
        self._unless_sent = weakref.finalize(self, _release, links)
        self._pickled = pickle.dumps(items, pickle.HIGHEST_PROTOCOL)
        request.mm_inputs.mm_items = self

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._unless_sent.detach()
        return pickle.loads, (self._pickled,)


def _release(links: list[Any]) -> None:
    for link in links:
        link.close_and_unlink()


async def _send(
    original: Callable[..., Awaitable[Any]], manager: Any, tokenized_obj: Any, **kwargs: Any
) -> Any:
    items = tokenized_obj.mm_inputs.mm_items if tokenized_obj.mm_inputs else []
    if len(items) > _FEW_ITEMS and is_ours(items[0]) and envs.SGLANG_USE_PICKLE_IPC.get():
        await asyncio.to_thread(Packed, tokenized_obj)
    return await original(manager, tokenized_obj, **kwargs)


def seams() -> list[Seam]:
    target = "sglang.srt.managers.tokenizer_manager.TokenizerManager._send_one_request"
    return [Seam(target, _send, uses=("tokenized_obj",))]
