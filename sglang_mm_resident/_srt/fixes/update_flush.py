"""A weight update must not leave the old weights' prefixes in the KV cache.

Stock sends the update once the last client has its reply or has left. A scheduler may then still
hold that request for a step or more, so it loads the weights and refuses to flush. Here the
update first waits for a flush, while it holds the lock that keeps new requests out.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from sglang_mm_resident._srt.seams import Seam

_PATIENCE_S = 60
# The manager for which the current task is updating weights, if the update is to flush.
_FLUSHING: ContextVar[Any] = ContextVar("flushing", default=None)


class _Busy(Exception):
    pass


def front_seams() -> list[Seam]:
    manager = "sglang.srt.managers.tokenizer_manager.TokenizerManager"
    return [
        Seam(f"{manager}.update_weights_from_disk", _update_from_disk, uses=("obj",)),
        *(
            Seam(f"{manager}.update_weights_from_{source}", _update, uses=("obj",))
            for source in ("distributed", "tensor", "ipc")
        ),
        Seam("sglang.srt.utils.aio_rwlock.RWLock.acquire_writer", _flush_when_locked),
    ]


async def _update(
    original: Callable[..., Awaitable[Any]], manager: Any, obj: Any, *args: Any, **kwargs: Any
) -> tuple[Any, ...]:
    before = _FLUSHING.set(manager if obj.flush_cache else None)
    try:
        return await original(manager, obj, *args, **kwargs)
    except _Busy as busy:
        return False, str(busy)
    finally:
        _FLUSHING.reset(before)


async def _update_from_disk(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Its result also counts the requests that were paused."""
    return (*await _update(*args, **kwargs), 0)[:3]


async def _flush_when_locked(original: Callable[..., Awaitable[None]], lock: Any) -> None:
    await original(lock)
    manager = _FLUSHING.get()
    if manager is None or lock is not manager.model_update_lock:
        return
    try:
        flush = await manager.flush_cache(timeout_s=_PATIENCE_S)
        if not flush.success:
            raise _Busy(
                f"The weights were not updated, since the cache was not flushed. {flush.message}"
            )
    except BaseException:
        await lock.release_writer()
        raise
