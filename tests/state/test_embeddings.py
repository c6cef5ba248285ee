import torch
from hypothesis import given
from hypothesis import strategies as st

from sglang_mm_resident._vision.store import EmbeddingStore


def entry(size):
    return torch.zeros(size, dtype=torch.uint8)


def test_the_least_recently_used_goes_first():
    store = EmbeddingStore(30)
    assert [store.put(key, entry(10), frame=False) for key in "abc"] == [0, 0, 0]
    store.get("a")
    assert store.put("d", entry(20), frame=False) == 2
    assert [key for key in "abcd" if store.get(key) is not None] == ["a", "d"]
    assert list(store.evicted) == ["b", "c"]


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(1, 120), st.booleans()), max_size=40))
def test_the_budget_holds_and_frames_take_at_most_half(puts):
    store, frames = EmbeddingStore(100), set()
    for name, size, frame in puts:
        store.put((name, frame), entry(size), frame=frame)
        frames |= {(name, frame)} if frame else set()
        kept = {key: rows.nbytes for key, rows in store._entries.items()}
        assert store.bytes == sum(kept.values()) <= 100
        assert sum(kept.get(key, 0) for key in frames) <= 50
        assert size > (50 if frame else 100) or (name, frame) in kept
