"""SGLang's ForwardBatch, with every step's MRoPE positions taken from the pool."""

from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

from sglang_mm_resident._srt import compat
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.status import Labelled
from sglang_mm_resident._state.deltas import pool_of

_SERVED = Labelled("steps_by_mode", "Steps whose positions came from the pool")
_LEFT_TO_STOCK = Labelled("stock_steps_by_mode", "Steps whose positions came from stock code")
_LABELS = {mode: mode.name.lower() for mode in ForwardMode}


class ResidentForwardBatch(ForwardBatch):
    """Adds no field: two-batch overlap rejects any that it does not know."""

    def _compute_mrope_positions_decode(self, model_runner: Any, batch: ScheduleBatch) -> None:
        pool = pool_of(batch.req_to_token_pool)
        if pool is None or (
            pool.tabled_slots
            and not pool.tabled_slots.isdisjoint(batch.req_pool_indices_cpu.tolist())
        ):
            _LEFT_TO_STOCK.add(_LABELS[self.forward_mode])
            super()._compute_mrope_positions_decode(model_runner, batch)
            return
        _SERVED.add(_LABELS[self.forward_mode])
        self.mrope_positions = pool.uniform(self.seq_lens, self.req_pool_indices, back=1)

    def _compute_mrope_positions_extend(self, model_runner: Any, batch: ScheduleBatch) -> None:
        pool = pool_of(batch.req_to_token_pool)
        if pool is None or self.extend_start_loc is None:
            _LEFT_TO_STOCK.add(_LABELS[self.forward_mode])
            super()._compute_mrope_positions_extend(model_runner, batch)
            return
        _SERVED.add(_LABELS[self.forward_mode])
        # A draft model prefills the batch that the target just did, with the same list of lengths.
        last_lengths, last_positions = pool.last_prefill
        if model_runner.is_draft_worker and last_lengths is batch.extend_lens:
            assert last_positions is not None
            self.mrope_positions = last_positions.clone()
            return

        if any(batch.multimodal_inputs):
            # The decode rows of a mixed chunk come last, and are in the pool already.
            decode_rows = 0 if pool.tabled_slots else len(batch.decoding_reqs or ())
            spans = pool.admit_prefill(batch, self.batch_size - decode_rows)
        else:
            spans = None
            pool.admit_text(batch)
        rows = self.req_pool_indices, self.extend_start_loc, self.extend_seq_lens
        positions = pool.ragged(self.positions, *rows, spans)
        self.mrope_positions = positions
        pool.last_prefill = batch.extend_lens, positions

    def compute_spec_mrope_positions(
        self, model_runner: Any, batch: ScheduleBatch, seq_positions: torch.Tensor | None = None
    ) -> None:
        pool = pool_of(batch.req_to_token_pool)
        if pool is None:
            _LEFT_TO_STOCK.add(_LABELS[self.forward_mode])
            super().compute_spec_mrope_positions(model_runner, batch, seq_positions)
            return
        _SERVED.add(_LABELS[self.forward_mode])
        if seq_positions is None:
            seq_positions = batch.spec_info.positions
            holder = self if compat.IS_1 else self.spec_info
            if (layout := getattr(holder, "ragged_verify_layout", None)) is not None:
                size = self.batch_size  # a layout may have rows for graph padding
                rows = layout.extend_start_loc[:size], layout.verify_lens[:size]
                indices = seq_positions.reshape(-1)
                self.mrope_positions = pool.ragged(indices, self.req_pool_indices, *rows)
                return
        self.mrope_positions = pool.uniform(seq_positions, self.req_pool_indices)


def seams() -> list[Seam]:
    overridden = (
        "_compute_mrope_positions_decode",
        "_compute_mrope_positions_extend",
        "compute_spec_mrope_positions",
    )
    target = "sglang.srt.model_executor.forward_batch_info.ForwardBatch"
    return [Seam(target, ResidentForwardBatch, uses=overridden)]
