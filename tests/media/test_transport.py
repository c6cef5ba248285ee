"""Pixels in shared memory, received by SGLang's own handle."""

import asyncio
import gc
import os
import pickle
import shutil
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from sglang_mm_resident._srt.media import packing, transport
from tests.media.origin import until

FRAMES = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8)


@pytest.fixture
def shared():
    pixels = transport.SharedPixels()
    yield pixels
    pixels.close()


def files(shared):
    return list(transport.FOLDER.glob(f"{shared._stem}_*"))


def test_a_request_keeps_its_pixels_after_the_cache_drops_them(shared):
    pixels = shared.share(FRAMES)
    messages = [pickle.dumps(transport._send(None, pixels)) for _ in range(2)]
    assert max(map(len, messages)) < 300 and len({f.stat().st_ino for f in files(shared)}) == 1
    del pixels
    gc.collect()
    for message in messages:
        ranks = [pickle.loads(message) for _ in range(2)]
        assert all(np.array_equal(rank.materialize(), FRAMES) for rank in ranks)
    assert files(shared) == []


@pytest.mark.parametrize("trouble", ["full", "missing", "swept"])
def test_trouble_with_shared_memory_costs_speed_only(shared, trouble, monkeypatch, tmp_path):
    if trouble == "full":
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: SimpleNamespace(total=10**6, free=10**5)
        )
    elif trouble == "missing":
        monkeypatch.setattr(transport, "FOLDER", tmp_path / "none")
    before = transport.status.counts["media.sent_inline"]
    pixels = shared.share(FRAMES)
    assert len(files(shared)) == (trouble == "swept")
    for file in files(shared):
        file.unlink()
    assert np.array_equal(pickle.loads(pickle.dumps(transport._send(None, pixels))), FRAMES)
    assert transport.status.counts["media.sent_inline"] == before + 1


def test_a_launch_clears_what_a_dead_one_left_and_spares_a_live_one(monkeypatch, tmp_path):
    monkeypatch.setattr(transport, "FOLDER", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=2**30))
    live = transport.SharedPixels()
    pixels = live.share(FRAMES)
    left = [tmp_path / f"sglang_mm_resident_dead{end}" for end in (".lock", "_0", "_0_link")]
    for path in (*left, other := tmp_path / "nccl-abc"):
        path.touch()
    transport.SharedPixels().close()
    assert not any(path.exists() for path in left) and other.exists()
    assert len(files(live)) == 1 and np.array_equal(pixels, FRAMES)
    live.close()
    assert list(tmp_path.iterdir()) == [other]


def test_a_front_that_is_killed_with_its_children_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(transport, "FOLDER", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**30, free=2**30))
    (other := tmp_path / "nccl-abc").touch()
    if not (pid := os.fork()):
        try:
            front = transport.SharedPixels()
            transport._send(None, _held := front.share(FRAMES))
            time.sleep(60)
        finally:
            os._exit(1)
    asyncio.run(until(lambda: len(list(tmp_path.iterdir())) == 4))
    for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
        process.kill()
    os.waitpid(pid, 0)
    asyncio.run(until(lambda: list(tmp_path.iterdir()) == [other]))


def test_a_small_tensor_arrives_plain_and_writable():
    got = pickle.loads(pickle.dumps(transport.Outgoing.of(np.arange(6).reshape(2, 3)), 5))
    assert type(got) is torch.Tensor and got.add_(1).tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("sent", [True, False])
def test_packed_items_arrive_or_leave_no_link(shared, monkeypatch, sent):
    def wrap(request):
        for item in request.mm_inputs.mm_items:
            item.feature = transport._send(None, item.feature)
        return request

    monkeypatch.setattr(packing.mm_utils, "wrap_shm_features", wrap)
    pixels = shared.share(FRAMES)
    inputs = SimpleNamespace(mm_items=[SimpleNamespace(feature=pixels) for _ in range(3)])
    packing.Packed(SimpleNamespace(mm_inputs=inputs))
    assert inputs.mm_items == [] and len(files(shared)) == 4
    message = sent and pickle.dumps(inputs)
    del inputs
    if sent:
        got = [item.feature.materialize() for item in pickle.loads(message).mm_items]
        assert np.array_equal(np.stack(got), [FRAMES] * 3)
    assert len(files(shared)) == 1
