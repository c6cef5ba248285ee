"""Spreads a visit's prompt tokens over a run, in place of one pass through the model's layers.

SGLang books and embeds one mixed batch. We take it a piece at a time, each beside a further step
of its decode rows, and hand back the hidden states of the prompts and of those rows' last step.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.model_executor.runner import prefill_cuda_graph_runner as stock

from sglang_mm_resident._engine.plan import Pieces, Plan
from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt.ranks import agreed
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps.backend import backend_of
from sglang_mm_resident._srt.steps.decoders import Forwarded
from sglang_mm_resident._state.deltas import pool_of

_DEEPSTACK = "input_deepstack_embeds"


def most_steps(batch: Any) -> int:
    """A grammar would make the host wait in each step."""
    runner, pool = STATE[Runner], pool_of(batch.req_to_token_pool)
    if not (runner.clock and runner.pace and runner.pace.small_step) or batch.has_grammar:
        return 1
    return agreed(runner.clock.small_steps()) if pool and not pool.tabled_slots else 1


class Spread(Forwarded):
    """The decoder of such a run. `plan` begins with the step that SGLang booked."""

    def __init__(self, model_runner: Any, rows: Any, plan: Plan, pieces: Pieces) -> None:
        booked = rows.req_to_token_pool.req_to_token[tuple(plan.new_keys)].long()
        super().__init__(model_runner, rows, plan, booked)
        self._pieces, self._backend = pieces, backend_of(model_runner)
        self._layers = stock._resolve_transformer_layer_model(model_runner.model)
        graphs = model_runner.prefill_cuda_graph_runner
        self._graphs = graphs if isinstance(graphs, stock.PrefillCudaGraphRunner) else None
        self.replayed = self._graphs is not None

    @contextlib.contextmanager
    def in_place_of_the_layers(self) -> Iterator[None]:
        self._whole, self._layers.forward = self._layers.forward, self._run
        try:
            yield
        finally:
            self._layers.forward = self._whole

    def _run(self, forward_batch: Any, **arguments: Any) -> torch.Tensor:
        self._mixed, self._arguments = forward_batch, arguments
        # SGLang's buffers for these may be those of its graphs.
        given = forward_batch.positions, forward_batch.mrope_positions, forward_batch.out_cache_loc
        self._given = [each.clone() for each in given]
        self._hidden = torch.empty_like(arguments["input_embeds"])
        self._describe(0)
        self._batch.positions = self.inputs.positions  # seeds draw by position
        prompts = self._pieces.lengths.shape[1]
        self.inputs = self.inputs._replace(key_counts=self._backend.step.lengths[prompts:])
        last_tokens = forward_batch.input_ids[self._pieces.tokens :]
        self.tokens = STATE[Runner].decode(self.plan, last_tokens, self, sample_last=False)
        self._hidden[self._pieces.tokens :] = self._decoded
        return self._hidden

    def forward(self, step: int) -> None:
        piece, inputs = self._pieces.at(step), self.inputs
        self._backend.step.take(self._pieces.lengths[step], self._pieces.taken[step])
        positions, axes, writes = self._given
        embeds = self._layers.get_input_embeddings()(inputs.input_ids)
        parts = {
            "positions": (positions[piece], inputs.positions),
            "mrope_positions": (axes.T[piece], inputs.axes.T),
            "out_cache_loc": (writes[piece], inputs.writes),
            "input_embeds": (self._arguments["input_embeds"][piece], embeds),
        }
        if (deepstack := self._arguments.get(_DEEPSTACK)) is not None:
            parts[_DEEPSTACK] = deepstack[piece], deepstack[self._pieces.tokens :]
        hidden = self._replay(parts) if self._graphs else self._compute(parts)
        self._hidden[piece], self._decoded = hidden.split([piece.stop - piece.start, len(embeds)])

    def sample(self) -> torch.Tensor:
        model = self._model_runner.model
        given = self.inputs.input_ids, self._decoded, model.lm_head, self._batch
        self._logits = model.logits_processor(*given).next_token_logits
        return super().sample()

    def _replay(self, parts: dict[str, Any]) -> torch.Tensor:
        graphs: Any = self._graphs
        buffers, tokens = graphs.buffers, sum(map(len, parts["positions"]))
        size = graphs._pad_to_bucket(tokens, graphs.capture_num_tokens)
        for name, both in parts.items():
            buffer = getattr(buffers, name)
            torch.cat(both, out=(buffer.T if name == "mrope_positions" else buffer)[:tokens])
        if _DEEPSTACK not in parts and graphs.buffer_registry.has_slot(_DEEPSTACK):
            buffers.input_deepstack_embeds[:size].zero_()
        buffers.out_cache_loc[tokens:size].zero_()  # padding writes to nobody's slot
        buffers.num_token_non_padded.fill_(tokens)
        return graphs.backend.replay(graphs._shape_key(size, self._mixed), self._mixed)[:tokens]

    def _compute(self, parts: dict[str, Any]) -> torch.Tensor:
        joined, batch = (
            {name: torch.cat(both) for name, both in parts.items()},
            copy.copy(self._mixed),
        )
        batch.positions, batch.out_cache_loc = joined.pop("positions"), joined.pop("out_cache_loc")
        batch.mrope_positions = joined.pop("mrope_positions").T.contiguous()
        batch.global_num_token_non_padded_cpu = len(batch.positions)
        joined["positions"] = (
            batch.mrope_positions if self._arguments["positions"].dim() == 2 else batch.positions
        )
        self._backend.init_forward_metadata_in_graph(batch)
        return self._whole(forward_batch=batch, **self._arguments | joined)
