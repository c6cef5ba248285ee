"""Pixels in shared memory, received by SGLang's own handle."""

import gc
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from sglang_mm_resident._srt.media import transport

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
    pixels = shared.share(FRAMES)
    assert len(files(shared)) == (trouble == "swept")
    for file in files(shared):
        file.unlink()
    before = transport.status.counts["media.sent_inline"]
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
