"""Reads a request's delta and prompt positions when it takes a slot."""

import math
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._state.deltas import POOLS, DeltaPool, PromptSpans, pool_of


class RequestPool(DeltaPool):
    """The pool of one request table, which a draft worker shares.

    Deltas are read from the requests, never from a batch's own list of media: a batch built for
    another purpose may leave that list empty.
    """

    def __init__(self, table: Any) -> None:
        super().__init__(table.req_to_token.shape[0], table.req_to_token.device)
        POOLS[table] = self
        self.last_prefill: tuple[object, torch.Tensor | None] = (None, None)

    def admit_request(self, req: Any) -> None:
        """Take the request's delta, without its prompt's positions."""
        slot, mm = req.kv.req_pool_idx, req.multimodal_inputs
        self.admit(slot, delta_of(mm), req.rid)
        self.tabled_slots.discard(slot)
        if mm is not None and mm.mrope_positions is not None:
            self._note_if_tabled(req, mm)

    def admit_text(self, batch: ScheduleBatch) -> None:
        """For a batch with no media: only the slots that held some need a look."""
        slots = batch.req_pool_indices_cpu.tolist()
        if used := self.with_delta(slots) | self.tabled_slots.intersection(slots):
            for slot, req in zip(slots, batch.reqs, strict=False):
                if slot in used:
                    self.admit_request(req)

    def admit_prefill(self, batch: ScheduleBatch, rows: int) -> PromptSpans:
        """Admit the first `rows` requests, and cut their tables to this step's tokens."""
        starts, widths, tables = [], [], []
        if self.tabled_slots:
            self.tabled_slots.difference_update(req.kv.req_pool_idx for req in batch.reqs[:rows])
        end = 0
        for row in range(rows):
            req, length = batch.reqs[row], batch.extend_lens[row]
            mm = req.multimodal_inputs
            self.admit(req.kv.req_pool_idx, delta_of(mm), req.rid)
            start, end = end, end + length
            if mm is None or (table := mm.mrope_positions) is None:
                continue
            done, width = batch.prefix_lens[row], table.numel() // 3
            if done >= width:
                continue
            if done or length < width:
                if done + length < width:
                    self._note_if_tabled(req, mm)
                width = min(length, width - done)
                table = table.narrow(1, done, width)
            if table.dtype is not torch.int64 or not table.is_cpu:
                table = table.to("cpu", torch.int64)
            starts.append(start)
            widths.append(width)
            tables.append(table)
        return starts, widths, tables

    def _note_if_tabled(self, req: Any, mm: Any) -> None:
        prompt_len, table_len = len(req.origin_input_ids), mm.mrope_positions.shape[1]
        if table_len > prompt_len:
            from_delta = torch.arange(prompt_len, table_len) + delta_of(mm)
            if (mm.mrope_positions[:, prompt_len:].cpu() != from_delta).any():
                self.tabled_slots.add(req.kv.req_pool_idx)
                status.log_once("this model precomputes its decode positions; stock serves them")


def delta_of(mm: Any) -> int:
    if mm is None or (tensor := mm.mrope_position_delta) is None:
        return 0
    delta = tensor.item()
    if type(delta) is int:
        return delta
    # Qwen3-Omni. SGLang rounds the prompt's positions down; doing so too keeps the text unbroken.
    if not delta.is_integer():
        status.log_once("fractional positions are rounded down, as rotations are found by index")
    return math.floor(delta)


def _admit_transferred(original: Callable[..., None], batch: ScheduleBatch) -> None:
    """A disaggregated decode node never runs the prefill that would admit its requests."""
    original(batch)
    if pool := pool_of(batch.req_to_token_pool):
        for req in batch.reqs:
            pool.admit_request(req)


def _admit_beams(original: Callable[..., None], coordinator: Any, group: Any, leader: Any) -> None:
    original(coordinator, group, leader)
    if pool := pool_of(coordinator.req_to_token_pool):
        members = group.member_rows_cpu.tolist()
        pool.fork(leader.kv.req_pool_idx, members)
        pool.tabled_slots.difference_update(members)


def _keep_prompt_table(
    original: Callable[..., torch.Tensor], mrope_positions: torch.Tensor, output_ids_len: int
) -> torch.Tensor:
    """Stock appends the output's positions at every retraction; the delta already gives them."""
    return mrope_positions if POOLS else original(mrope_positions, output_ids_len)


def seams() -> list[Seam]:
    return [
        Seam(
            "sglang.srt.disaggregation.decode_schedule_batch_mixin"
            ".ScheduleBatchDisaggregationDecodeMixin.prepare_for_prebuilt",
            _admit_transferred,
        ),
        Seam(
            "sglang.srt.beam_search.coordinator.BeamCoordinator._spawn_member_rows",
            _admit_beams,
            uses=("group", "leader"),
        ),
        Seam(
            "sglang.srt.managers.mm_utils.extend_mrope_positions_for_retracted_request",
            _keep_prompt_table,
            uses=("mrope_positions", "output_ids_len"),
        ),
    ]
