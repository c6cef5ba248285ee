"""Single requests whose right positions are known by hand."""

import copy
import logging

import pytest
import torch
from sglang.srt.disaggregation.decode import DecodeReqToTokenPool
from sglang.srt.layers.rotary_embedding import MRotaryEmbedding
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.runtime_context import get_context

from sglang_mm_resident._srt import positions, status
from sglang_mm_resident._srt.positions import admission
from tests.scheduler.formula import Grid

SMALL_IMAGE = (4, Grid(1, 2, 2), 12)


def decoded(rig):
    decodes = [f for f in rig.forwards if f.forward_mode.is_decode()]
    return [f.mrope_positions[:, 0].tolist() for f in decodes]


def test_first_generated_token_follows_the_image(rig):
    rig.admit(*SMALL_IMAGE, new_tokens=3)
    rig.drain()
    assert decoded(rig) == [[18] * 3, [19] * 3]


def test_text_request_overwrites_the_delta_of_its_slot(rig):
    rig.admit(*SMALL_IMAGE)
    rig.drain()
    slot = rig.forwards[-1].req_pool_indices.item()
    assert rig.pool.deltas[slot] == -2
    rig.admit(9)
    rig.drain()
    assert rig.forwards[-1].req_pool_indices.item() == slot
    assert rig.pool.deltas[slot] == 0


def test_a_batch_that_lists_no_media_cannot_zero_a_live_delta(rig):
    rig.admit(*SMALL_IMAGE, new_tokens=3)
    prefill = copy.copy(rig.step())
    prefill.multimodal_inputs, prefill.input_ids = [None], rig.forwards[-1].input_ids
    rig.init_new(prefill)
    rig.drain()
    assert decoded(rig) == [[18] * 3, [19] * 3]


def test_delta_crosses_once_however_many_chunks_and_steps(rig):
    rig.admit(20, Grid(1, 6, 6), 30, new_tokens=9)
    rig.drain()
    assert [f.forward_mode.is_decode() for f in rig.forwards] == [False] * 3 + [True] * 8
    assert rig.pool.uploaded == 1


def test_repeated_retraction_after_a_final_image_grows_no_table(rig):
    """Stock would go on from the image's time axis, which is behind its other two."""
    req = rig.admit(4, Grid(1, 3, 3), new_tokens=20)
    for generated in (5, 9):
        while len(req.output_ids) + rig.lag < generated:
            rig.step()
        rig.retract_all()
        assert req.is_retracted
    rig.step()
    assert req.multimodal_inputs.mrope_positions.shape == (3, 13)
    rig.drain()
    assert decoded(rig) == [[7 + i] * 3 for i in range(19) if i not in (4, 8)]


def test_decode_node_learns_the_delta_without_a_prefill(rig):
    req = rig.request(3, Grid(1, 16, 16), 2)
    rig.table.alloc([req])
    req.init_next_round_input()
    req.extend_end = len(req.origin_input_ids)
    req.output_ids.append(7)
    template = rig.decoding([5])
    batch = ScheduleBatch(
        reqs=[req], req_to_token_pool=rig.table, model_config=template.model_config
    )
    batch.device = template.device
    try:
        batch.prepare_for_prebuilt()
        first = rig.pool.uniform(batch.seq_lens, batch.req_pool_indices)
    finally:
        rig.table.free(req)
    assert first.flatten().tolist() == [261 - 240] * 3


def test_pool_covers_the_extra_rows_of_a_decode_node(rig):
    table = DecodeReqToTokenPool(4, 8, rig.device, enable_memory_saver=False, pre_alloc_size=6)
    assert len(admission.RequestPool(table).deltas) > max(table.free_slots) >= 9


def test_precomputed_decode_positions_go_to_stock_and_are_counted(rig, caplog):
    """GLM-Image lays its generated tokens out on a grid."""
    status.log_once.cache_clear()
    planned = rig.request(6, Grid(1, 3, 3))
    req = rig.request(6, new_tokens=9)
    req.multimodal_inputs = planned.multimodal_inputs
    req.multimodal_inputs.mrope_position_delta = torch.zeros(1, dtype=torch.long)
    rig.expected[req.rid] = rig.expected[planned.rid]
    with caplog.at_level(logging.INFO, "sglang_mm_resident"):
        rig.submit(req)
        rig.step(), rig.step()
        rig.admit(*SMALL_IMAGE, new_tokens=12)  # a mixed step: its decode row is on the grid
        rig.drain()
    assert "precomputes its decode positions" in caplog.text
    report = status.snapshot(0)
    assert report["stock_steps_by_mode"] == {"decode": 7}
    assert report["steps_by_mode"] == {"extend": 1, "mixed": 1, "decode": 5}


@pytest.mark.parametrize("seconds", [2.0, 1.5])
def test_omni_float_positions_run_on_without_a_gap(rig, seconds):
    video, start = 251, 252
    ids = [1, 2, start, *[video] * 18, 3, 4, 5]
    table, delta = MRotaryEmbedding.get_rope_index_qwen3_omni(
        *(2, 250, video, start),
        input_ids=torch.tensor([ids]),
        video_grid_thw=torch.tensor([[2, 6, 6]]),
        second_per_grid_ts=torch.tensor([seconds]),
        **{"audio_token_id": 253, "audio_start_token_id": 254, "position_id_per_seconds": 3},
    )
    assert delta.is_floating_point() and delta.item().is_integer() == (seconds == 2.0)
    req = rig.request(Grid(1, 1, len(ids)))
    req.multimodal_inputs.mrope_positions = table.squeeze(1)
    req.multimodal_inputs.mrope_position_delta = delta
    last = int(table[0, 0, -1])
    whole = [*map(tuple, table.squeeze(1).T.long().tolist()), *((last + i,) * 3 for i in (1, 2, 3))]
    rig.expected[req.rid] = whole.__getitem__
    rig.submit(req)
    rig.drain()
    assert decoded(rig) == [[last + i] * 3 for i in (1, 2, 3)]


def test_media_without_positions_is_served_as_text(rig):
    req = rig.request(*SMALL_IMAGE)
    req.multimodal_inputs.mrope_positions = req.multimodal_inputs.mrope_position_delta = None
    rig.expected[req.rid] = lambda index: (index,) * 3
    rig.submit(req)
    rig.drain()
    assert decoded(rig)[0] == [20] * 3


def test_rl_on_policy_target_is_left_to_stock(rig, monkeypatch, caplog):
    batch = rig.decoding(SMALL_IMAGE)
    monkeypatch.delitem(admission.POOLS, rig.table)
    get_context().override("test", rl_on_policy_target="fsdp")
    try:
        with caplog.at_level(logging.INFO, "sglang_mm_resident"):
            positions.prepare(rig.runner)
        forward = rig.init_new(batch)
    finally:
        get_context().override("test", rl_on_policy_target=None)
    assert forward.mrope_positions.flatten().tolist() == [20] * 3
    assert "ignores the delta on purpose" in caplog.text
    assert status.snapshot(0)["stock_steps"] == 1
