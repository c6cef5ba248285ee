"""SGLang's own update route in front of a real scheduler, which lags a step behind its replies."""

import asyncio
from unittest import mock

import pytest
from sglang.srt.managers.io_struct import FlushCacheReqOutput, UpdateWeightFromDiskReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.utils.aio_rwlock import RWLock

from sglang_mm_resident._srt import seams
from sglang_mm_resident._srt.fixes import update_flush


@pytest.fixture
def lagging(started):
    """The last request has had its reply, and its prefix is in the cache."""
    started.reset("torch")
    request = started.admit(20, new_tokens=9, sampling={"ignore_eos": False, "stop_regex": "(?s)."})
    while not request.finished():
        started.step()
    assert started.scheduler.tree_cache.evictable_size() > 0
    return started


def front_of(rig, steps):
    """The scheduler takes up to `steps` while a flush waits for it."""
    front = mock.Mock(is_pause=False, is_pause_cond=asyncio.Condition(), model_update_lock=RWLock())

    async def flush_cache(timeout_s):
        assert await front.model_update_lock.is_locked()
        for _ in range(steps * (timeout_s > 0)):
            rig.step()
        return FlushCacheReqOutput(success=rig.scheduler.flush_cache())

    async def update(request):
        reply = rig.scheduler.weight_updater.update_weights_from_disk(request)
        return reply.success, reply.message, reply.num_paused_requests

    front.flush_cache = flush_cache
    front._wait_for_model_update_from_disk = mock.Mock(side_effect=update)
    return front


def update(rig, front, route=None, **options):
    path = rig.runner.model_config.model_path
    request = UpdateWeightFromDiskReqInput(model_path=path, load_format="auto", **options)
    result = asyncio.run((route or TokenizerManager.update_weights_from_disk)(front, request))
    assert not asyncio.run(front.model_update_lock.is_locked())
    return result


def test_every_route_is_hooked(started):
    assert seams.faults(update_flush.front_seams()) == []


def test_stock_keeps_the_old_weights_prefixes(lagging):
    stock = TokenizerManager.update_weights_from_disk.__wrapped__
    success, message, _ = update(lagging, front_of(lagging, 2), stock)
    assert not success and "Weights were updated, but the cache was not flushed" in message
    assert lagging.scheduler.tree_cache.evictable_size() > 0


def test_an_update_waits_until_it_can_flush(lagging):
    success, message, _ = update(lagging, front_of(lagging, 2))
    assert success, message
    assert lagging.scheduler.tree_cache.evictable_size() == 0


def test_if_it_cannot_the_weights_stay(lagging):
    success, message, _ = update(lagging, front := front_of(lagging, 0))
    assert not success and "were not updated" in message
    front._wait_for_model_update_from_disk.assert_not_called()


def test_an_update_that_asks_for_no_flush_gets_none(lagging):
    assert update(lagging, front_of(lagging, 2), flush_cache=False)[0]
    assert lagging.scheduler.tree_cache.evictable_size() > 0
