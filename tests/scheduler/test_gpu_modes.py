"""Modes whose forward pass needs a GPU, taken as far as SGLang's real batches and buffers."""

import copy
import dataclasses
import inspect
from types import SimpleNamespace

import torch
from sglang.srt.batch_overlap.two_batch_overlap import TboForwardBatchPreparer
from sglang.srt.model_executor.cuda_graph_buffer_registry import build_decode_registry
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.speculative.dspark_components.dspark_kv_inject import TargetHiddenKvInjector
from sglang.srt.speculative.eagle_info import EagleDraftExtendInput, EagleDraftInput

from sglang_mm_resident._srt import status
from tests.scheduler import drafts
from tests.scheduler.formula import Grid

PROMPTS = [(3, Grid(1, 2, 1 + i % 4), 2) if i % 3 else (4 + i,) for i in range(10)]


def test_draft_extend_gives_each_request_its_own_delta(rig):
    forward = drafts.draft_extend(rig, rig.decoding(*PROMPTS), tokens=4)
    assert forward.mrope_positions.shape == (3, 40)
    assert len((forward.mrope_positions[0] - forward.positions).unique()) == 4


def test_eagle_can_advance_draft_positions_in_place(rig):
    forward = drafts.draft_decode(rig, rig.decoding(*PROMPTS))
    for _ in range(2):
        forward.positions.add_(1)
        forward.mrope_positions.add_(1)
        rig.check(forward, [2] * 10)


def test_ragged_verify_padding_keeps_delta_zero(rig):
    forward = drafts.ragged_verify(rig, rig.decoding(*PROMPTS[:3]), [1, 5, 2], padding=4)
    assert forward.mrope_positions[:, 8:].tolist() == [[0] * 4] * 3


def test_text_positions_that_stock_prepared_on_the_device_are_kept(rig):
    batch = rig.decoding((5,), (7,))
    draft = EagleDraftInput()
    draft.positions, prepared = batch.seq_lens.clone(), batch.seq_lens.repeat(3, 1)
    forward = rig.speculate(batch, ForwardMode.DECODE, draft, [1, 1], spec_mrope_positions=prepared)
    assert forward.mrope_positions is prepared


def test_draft_prefill_reuses_what_the_target_sent(rig, monkeypatch):
    rig.admit(3, Grid(1, 3, 3), 2)
    batch = copy.copy(rig.step())
    batch.spec_info, batch.input_ids = EagleDraftExtendInput(), rig.forwards[-1].input_ids
    draft_runner = copy.copy(rig.runner)
    draft_runner.is_draft_worker = True
    monkeypatch.setattr(rig.pool, "_upload", None)
    forward = rig.init_new(batch, draft_runner)
    rig.check(forward, batch.extend_lens)
    assert forward.mrope_positions is not rig.forwards[-1].mrope_positions


def test_graph_buffers_hold_no_stale_position(rig):
    registry = build_decode_registry(
        device=rig.device,
        **{"max_bs": 8, "max_num_token": 8, "seq_len_fill_value": 1, "share_pool": False},
        cache_loc_dtype=torch.int64,
    )
    batch = rig.decoding(*PROMPTS[:8])
    for rows in (8, 5):
        for req in batch.reqs[rows:]:
            rig.abort(req)
        rig.step(), rig.step()
        forward = rig.forwards[-1]
        sizes = {"raw_bs": rows, "raw_num_tokens": rows, "padded_bs": 8, "padded_num_tokens": 8}
        registry.fill_from(forward, **sizes)
    static = {name: registry.get_slot(name).buffer for name in registry.slot_names()}
    replayed = static["mrope_positions"]
    assert torch.equal(replayed[:, :5], forward.mrope_positions)
    assert not replayed[:, 5:].any()
    assert torch.equal(
        rig.pool.uniform(static["seq_lens"], static["req_pool_indices"], 1), replayed
    )


def test_two_batch_overlap_splits_our_batch(rig):
    rig.decoding(*PROMPTS[:4])
    forward = rig.forwards[-1]
    stock = type(forward).__mro__[1]
    assert dataclasses.fields(forward) == dataclasses.fields(stock)
    second_half = TboForwardBatchPreparer.filter_batch(
        forward,
        **{"start_token_index": 2, "end_token_index": 4, "start_seq_index": 2, "end_seq_index": 4},
        out_num_token_non_padded=torch.tensor(2),
    )
    assert torch.equal(second_half.mrope_positions, forward.mrope_positions[:, 2:])


def test_idle_rank_has_no_positions_and_does_no_work(rig):
    batch = copy.copy(rig.decoding((5,)))
    batch.reqs = []
    batch.prepare_for_idle()
    before = dict(status.counts)
    assert rig.init_new(batch).mrope_positions.shape == (3, 0)
    assert status.counts == before


def test_dspark_reads_the_pool_where_it_supports_mrope(rig):
    req = rig.admit(3, Grid(1, 3, 3), new_tokens=20)
    rig.step(), rig.step(), rig.step()
    rig.retract_all()
    batch = rig.step()
    if not hasattr(ForwardBatch, "extend_mrope_positions_cpu"):
        assert "mrope" not in inspect.getsource(TargetHiddenKvInjector)  # 0.5.23
        return
    on_host = ForwardBatch.extend_mrope_positions_cpu(batch, batch.seq_lens_cpu)
    assert torch.equal(on_host, rig.forwards[-1].mrope_positions.cpu())

    injected = {}
    injector = object.__new__(TargetHiddenKvInjector)
    injector.draft_model = SimpleNamespace(is_mrope_enabled=True)
    injector._inject = injected.update
    batch = copy.copy(batch)
    batch.multimodal_inputs = None
    indices = batch.seq_lens.new_tensor([15, 16])
    injector.inject_target_hidden(
        target_hidden=None, cache_loc=None, positions=indices, batch=batch
    )
    want = [list(rig.expected[req.rid](index)) for index in (15, 16)]
    assert injected["positions"].T.tolist() == want
