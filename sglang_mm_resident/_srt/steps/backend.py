"""Our step attention as SGLang's attention backend. Its graphs need no planning by the host."""

from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import (
    ATTENTION_BACKENDS,
    register_attention_backend,
)
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.layout.paged_view import paged_kv_view
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.model_executor.runner.prefill_cuda_graph_runner import (
    get_prefill_num_tokens_to_capture,
)
from sglang.srt.runtime_context import get_exec, get_flags

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._srt.known import OUR_BACKEND
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps import check, counters, layers
from sglang_mm_resident._switches import ATTENTION
from sglang_mm_resident.kernels._chip import chip_of
from sglang_mm_resident.kernels._step_attention import op, tiles
from sglang_mm_resident.kernels._step_attention.step import NO_PLAN, Step

# From this many pairs of a prompt's token and a key, SGLang's kernels gain more than a graph does.
LONG_PAIRS = 2**22


def backend_of(model_runner: Any) -> Any:
    """The backend of a decode step's softmax attention, ours or not."""
    backend = getattr(model_runner.attn_backend, "full_attn_backend", model_runner.attn_backend)
    return getattr(backend, "decode_backend", backend)


@register_attention_backend(OUR_BACKEND)
class StepBackend(AttentionBackend):
    """The backend that SGLang would have had keeps long prompts, unless that is Triton's too."""

    step: Step

    def __init__(self, runner: Any) -> None:
        self._layers = layers.of(runner.model)
        if reason := layers.why_not_plain(self._layers):
            raise LaunchError(f"Our attention needs {ATTENTION.variable}=0 here: {reason}.")
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self._page_size, self._key_slots = runner.page_size, runner.req_to_token_pool.req_to_token
        device = self._key_slots.device
        self.tiling = op.tiling_for(*layers.shape(self._layers[0]), chip_of(device))
        self._no_plan = torch.zeros(self.tiling.table_size, dtype=torch.int32, device=device)
        # What the graphs read.
        self.prefill_room: Step | None = None
        self._decode_room: Step | None = None
        name = get_exec().kernel.attention_backend
        self._stock = None if name == "triton" else ATTENTION_BACKENDS[name](runner)
        self._left_to_stock = False
        k, _ = self._cache(self._layers[0])
        check.check(self.tiling, self._page_size, runner.dtype, k.dtype, device)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Graphs take turns, so they can share a page table as long as the context."""
        step = self.prefill_room
        if not (step and step.holds(max_bs, max_num_tokens)):
            step = self._blank(max_bs, max_num_tokens, self._key_slots.shape[1])
        self._decode_room = step

    def init_prefill_cuda_graph_state(self, *, max_num_tokens: int, max_req_slots: int) -> None:
        self.prefill_room = self._blank(max_req_slots, max_num_tokens, self._key_slots.shape[1])

    def prepare(self, runner: Any, graphs: Any) -> None:
        # SGLang asks the outermost backend, which wraps ours where there are linear layers.
        runner.attn_backend.can_run_prefill_cuda_graph = self.can_run_prefill_cuda_graph
        if graphs.prefill.backend == Backend.BREAKABLE:
            tokens = max(get_prefill_num_tokens_to_capture(graphs.prefill.bs))
            self.stay_in_breakable_graphs(tokens, graphs.decode.max_bs)

    def stay_in_breakable_graphs(self, tokens: int, rows: int) -> None:
        """Those would stop at each of our layers, to call it from Python."""
        self.init_prefill_cuda_graph_state(max_num_tokens=tokens, max_req_slots=rows)
        for layer in self._layers:
            layer.use_prefill_attention_wrapper = False

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def can_run_prefill_cuda_graph(self, batch: Any) -> bool:
        fits = self._fits(batch.batch_size, sum(batch.extend_seq_lens_cpu))
        return fits and not self._is_long(batch)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if not (rows := forward_batch.batch_size):
            return
        # A breakable graph is captured from here, on one long prompt, and must hold our kernel.
        ours = forward_batch.forward_mode.is_decode() or get_flags().dp.capturing_prefill_graph
        if self._stock and not ours and self._is_long(forward_batch):
            self._left_to_stock, STATE[Runner].visit.spared_keys = True, 0
            counters.LONG_STEPS.add()
            self._stock.init_forward_metadata(forward_batch)
            return
        tokens, room = len(forward_batch.out_cache_loc), self.prefill_room
        if room and room.holds(rows, tokens):
            room.new[rows:] = 0  # a full graph reads every row
        else:
            room = self._blank(rows, tokens, int(forward_batch.seq_lens_cpu.max()))
        self._load(room, forward_batch)
        tiles.cut(self.step)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        room = self._decode_room if forward_batch.forward_mode.is_decode() else self.prefill_room
        assert room is not None
        self._load(room, forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        tiles.cut(self.step)

    def _fits(self, rows: int, tokens: int) -> bool:
        return not self.prefill_room or self.prefill_room.holds(rows, tokens)

    def _is_long(self, batch: Any) -> bool:
        cached, new = batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu
        pairs = (n * (keys + n // 2) for keys, n in zip(cached, new, strict=True) if n > 1)
        return self._stock is not None and (not self._fits(0, sum(new)) or sum(pairs) > LONG_PAIRS)

    def _blank(self, rows: int, tokens: int, keys: int) -> Step:
        groups = STATE[Runner].groups
        plan = groups.table if groups else self._no_plan
        return Step.blank(self.tiling, plan, self._page_size, rows, tokens, keys)

    def _load(self, room: Step, batch: Any) -> None:
        visit = STATE[Runner].visit
        first_planned = visit.first_decoding if visit.spared_keys else NO_PLAN
        new = None if batch.forward_mode.is_decode() else batch.extend_seq_lens
        self.step, self._left_to_stock = room.first(batch.batch_size), False
        self.step.load(self._key_slots, batch.req_pool_indices, batch.seq_lens, new, first_planned)

    def _cache(self, layer: Any) -> list[torch.Tensor]:
        shape = self._page_size, layer.tp_k_head_num, layer.head_dim
        return [paged_kv_view(each, *shape) for each in self.kv_layers.read(layer.layer_id).kv()]

    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
    ) -> torch.Tensor:
        if self._stock and self._left_to_stock:
            return self._stock.forward_extend(q, k, v, layer, forward_batch, save_kv_cache)
        if save_kv_cache and k is not None:
            where = KVWriteLoc.for_layer(forward_batch, layer)
            stored = self.kv_layers.layer(layer.layer_id)
            stored.store(layer, where, k, v, layer.k_scale, layer.v_scale)
        keys, values = self._cache(layer)
        scale, value_scale = layer.scaling, 1.0
        # The pool divides by a checkpoint's scales only when it converts.
        if keys.dtype != q.dtype and layer.k_scale is not None:
            scale, value_scale = scale * layer.k_scale_float, layer.v_scale_float
        q, given = q.reshape(len(q), -1, layer.head_dim), forward_batch._attn_output
        out = q.new_empty(q.shape) if given is None else given.view(q.shape)
        op.step_attention(out, q, keys, values, self.step, scale, value_scale)
        return out.flatten(1)

    forward_decode = forward_extend
