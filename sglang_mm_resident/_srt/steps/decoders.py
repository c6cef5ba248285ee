"""SGLang's model and sampler, as the runner's `Decoder`."""

import dataclasses
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor import forward_batch_info
from sglang.srt.model_executor.runner import DecodeCudaGraphRunner
from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import FullCudaGraphBackend

from sglang_mm_resident._engine.plan import Plan
from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.steps import linear
from sglang_mm_resident._srt.steps.backend import StepBackend, backend_of
from sglang_mm_resident._srt.steps.grammars import Ahead
from sglang_mm_resident._state.deltas import pool_of
from sglang_mm_resident.kernels._advance import NEVER, StepInputs


def serves(model_runner: Any, rows: int) -> bool:
    """Past the largest graph, a step costs the host more than a visit does."""
    graphs = model_runner.decode_cuda_graph_runner
    return not isinstance(graphs, DecodeCudaGraphRunner) or rows <= graphs.max_bs


def plans_on_host(model_runner: Any) -> bool:
    """FlashInfer stages each step's plan in one buffer, so the host must not run ahead."""
    return model_runner.decode_attention_backend_str == "flashinfer"


class Forwarded:
    """Each step goes through SGLang's model runner, with any backend and with or without graphs."""

    def __init__(self, model_runner: Any, rows: Any, plan: Plan, cache_slots: torch.Tensor) -> None:
        self._model_runner, self.rows, self.plan = model_runner, rows, plan
        self.cache_slots, self.save_every = cache_slots, linear.save_every(rows) or NEVER
        self.in_lockstep = rows.has_grammar or plans_on_host(model_runner)
        self.outputs: list[Any] = []  # with each step's log-probs
        self.replayed = False
        self._grammars = [(row, req) for row, req in enumerate(rows.reqs) if req.grammar]
        for _, req in self._grammars:
            req.grammar = Ahead(req.grammar)
        pool = pool_of(rows.req_to_token_pool)
        slots = len(rows.req_to_token_pool.req_to_token)
        self.deltas = pool.deltas if pool else cache_slots.new_zeros(slots)
        # SGLang's scheduler waits for this event before it rewrites the request table.
        model_runner.shared_read_done_event = None
        self.inputs = self._load()

    def _load(self) -> StepInputs:
        inputs, rows = StepInputs.blank(len(self.plan.counts), self.deltas.device), self.rows
        rows.input_ids, rows.out_cache_loc = inputs.input_ids, inputs.writes
        rows.seq_lens = inputs.lengths
        if rows.mamba_track_indices is not None:
            rows.mamba_track_mask = inputs.saves
        return inputs

    def _describe(self, step: int) -> None:
        rows = self.rows
        rows.seq_lens_cpu, rows.seq_lens_sum = torch.from_numpy(self.plan.lengths_at(step)), None
        self._batch = forward_batch_info.ForwardBatch.init_new(
            rows, self._model_runner, return_hidden_states_before_norm=False
        )

    def forward(self, step: int) -> None:
        self._describe(step)
        output = self._model_runner.forward(self._batch)
        self._logits, self.replayed = output.logits_output.next_token_logits, output.can_run_graph

    def see(self, step: int, tokens: list[int]) -> None:
        for row, req in self._grammars:
            if step < self.plan.counts[row]:
                req.grammar.run_ahead(tokens[row])

    def sample(self) -> torch.Tensor:
        output, info = LogitsProcessorOutput(self._logits), self._batch.sampling_info
        if info.penalties is not None:
            info.penalties = info.penalties.for_another_launch()
        tokens = self._model_runner.sample(output, self._batch)
        self.outputs.append(dataclasses.replace(output, next_token_logits=None))
        return tokens


class Replayed(Forwarded):
    """FlashAttention's graph, or ours, is loaded once, with the page table of the run's last step.

    After that, a step changes only what `advance` writes, and reads nothing of the scheduler's.
    """

    def _load(self) -> StepInputs:
        model_runner, rows, count = self._model_runner, self.rows, len(self.plan.counts)
        rows.seq_lens, rows.out_cache_loc = self.plan.ends, rows.input_ids  # any will do
        saves = self.deltas.new_zeros(count, dtype=torch.bool)
        if tracks := rows.mamba_track_indices is not None:
            rows.mamba_track_mask = saves
        self._describe(self.plan.steps)
        graphs = self._graphs = model_runner.decode_cuda_graph_runner
        graphs.load_batch(self._batch)
        graphs._publish_read_done(in_graph=False)
        self.replayed, buffers = True, graphs.buffers
        self._batch.positions = buffers.positions[:count]  # seeds draw by position
        if pool_of(rows.req_to_token_pool):
            status.counts["steps_by_mode.decode"] += self.plan.steps - 1
        if isinstance(attention := backend_of(model_runner), StepBackend):
            key_counts = attention.step.lengths  # its graph cuts the tiles from these
        else:
            key_counts = attention.decode_cuda_graph_metadata[graphs.bs].cache_seqlens_int32
        return StepInputs(
            *(buffers.input_ids, buffers.positions, buffers.mrope_positions, buffers.seq_lens),
            *(key_counts, buffers.out_cache_loc),
            buffers.mamba_track_mask if tracks else saves,
        )

    def forward(self, step: int) -> None:
        output = self._graphs.backend.replay(self._graphs._replay_graph_key, self._batch)
        self._logits = output.next_token_logits[: len(self.plan.counts)]


def choose(model_runner: Any, rows: Any, plan: Plan, cache_slots: torch.Tensor) -> Forwarded:
    graphs, pool = model_runner.decode_cuda_graph_runner, pool_of(rows.req_to_token_pool)
    replays = (
        isinstance(graphs, DecodeCudaGraphRunner)
        and type(graphs.backend) is FullCudaGraphBackend
        and not (graphs.disable_padding or (pool and pool.tabled_slots))
        and _needs_only_lengths(model_runner)
    )
    return (Replayed if replays else Forwarded)(model_runner, rows, plan, cache_slots)


def _needs_only_lengths(model_runner: Any) -> bool:
    if isinstance(attention := backend_of(model_runner), StepBackend):
        return True
    return model_runner.decode_attention_backend_str == "fa3" and not (
        attention.local_attn_builder
        or attention.needs_cpu_seq_lens
        or attention.is_prefill_aware_swa
    )
