"""What keeps SGLang's kernels from holding up a step."""

from types import SimpleNamespace

import pytest
from sglang.kernels.ops.memory import small_copy
from sglang.srt.mem_cache import allocation

from sglang_mm_resident._srt import compat
from sglang_mm_resident._srt.mixed import stalls
from sglang_mm_resident._srt.mixed.pace import Pace
from sglang_mm_resident._srt.state import STATE


def test_the_request_table_is_written_from_aligned_slots(rig, monkeypatch):
    seen = []

    class Kernel:
        def __getitem__(self, grid):
            return lambda *args: (seen.append(args[6].data_ptr() % 16), kernel[grid](*args))

    kernel = allocation.write_req_to_token_pool_triton
    monkeypatch.setattr(allocation, "write_req_to_token_pool_triton", Kernel())
    monkeypatch.setattr(allocation, "support_triton", lambda _: True)
    offsets = set()
    for length in (3, 5, 7):
        rig.admit(length, new_tokens=1)
        slots = rig.step().out_cache_loc
        offsets.add(slots.data_ptr() % 16)
        rows = rig.table.req_to_token[rig.forwards[-1].req_pool_indices[0]]
        assert rows[:length][-len(slots) :].tolist() == slots.tolist()
        rig.drain()
    assert offsets == {0, 8} and seen == [0] * 3


def test_only_the_newest_sglang_keeps_its_small_copy(started):
    """With no tensors, the original raises."""
    if compat.IS_1:
        with pytest.raises(TypeError):
            small_copy.try_small_copy(None, None)
    else:
        assert small_copy.try_small_copy(None, None) is False


@pytest.mark.parametrize(
    ("tokens", "slots", "full", "paced", "given", "captured"),
    [
        (256, 512, True, True, 0, 1),
        (16, 512, True, True, 0, 0),
        (256, 32, True, True, 0, 0),
        (256, 512, False, True, 0, 0),
        (256, 512, True, False, 0, 0),
        (256, 512, True, True, 4, 4),
    ],
)
def test_attention_is_not_split_over_many_slots(
    tokens, slots, full, paced, given, captured, monkeypatch
):
    monkeypatch.setitem(STATE._parts, Pace, Pace(256, 256) if paced else None)
    backend, seen = SimpleNamespace(num_splits=given), []
    runner = SimpleNamespace(attn_backend=backend)
    graphs = SimpleNamespace(model_runner=runner, _is_full_backend=full, _capture_req_slots=slots)
    stalls._capture_unsplit(lambda *_: seen.append(backend.num_splits), graphs, tokens)
    assert (seen, backend.num_splits) == ([captured], given)
