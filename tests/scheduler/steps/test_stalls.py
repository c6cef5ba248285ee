"""What keeps SGLang's kernels from holding up a step."""

from types import SimpleNamespace

import pytest
from sglang.srt.mem_cache import allocation

from sglang_mm_resident._srt.steps import stalls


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
    started, tokens, slots, full, paced, given, captured, monkeypatch
):
    monkeypatch.setattr(started.ours, "pace", started.ours.pace if paced else None)
    backend, seen = SimpleNamespace(num_splits=given), []
    runner = SimpleNamespace(attn_backend=backend)
    graphs = SimpleNamespace(model_runner=runner, _is_full_backend=full, _capture_req_slots=slots)
    stalls._capture_unsplit(lambda *_: seen.append(backend.num_splits), graphs, tokens)
    assert (seen, backend.num_splits) == ([captured], given)
