"""Our step attention as SGLang's attention backend. Its graphs need no planning by the host."""

from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.layout.paged_view import paged_kv_view
from sglang.srt.mem_cache.memory_pool import KVWriteLoc

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._srt.known import OUR_BACKEND
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.steps import check, layers
from sglang_mm_resident._switches import ATTENTION
from sglang_mm_resident.kernels._chip import chip_of
from sglang_mm_resident.kernels._step_attention import op, tiles
from sglang_mm_resident.kernels._step_attention.step import NO_PLAN, Step


def backend_of(model_runner: Any) -> Any:
    """The backend of a decode step's softmax attention, ours or not."""
    backend = getattr(model_runner.attn_backend, "full_attn_backend", model_runner.attn_backend)
    return getattr(backend, "decode_backend", backend)


@register_attention_backend(OUR_BACKEND)
class StepBackend(AttentionBackend):
    def __init__(self, runner: Any) -> None:
        found = layers.of(runner.model)
        if reason := layers.why_not_plain(found):
            raise LaunchError(f"{ATTENTION.variable}=1 cannot serve this model: {reason}.")
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self._page_size, self._key_slots = runner.page_size, runner.req_to_token_pool.req_to_token
        device = self._key_slots.device
        self.tiling = op.tiling_for(*layers.shape(found[0]), chip_of(device))
        self._no_plan = torch.zeros(self.tiling.table_size, dtype=torch.int32, device=device)
        self._captured: dict[bool, Step] = {}  # by whether the graphs decode
        k, _ = self._cache(found[0])
        check.check_step(self.tiling, self._page_size, runner.dtype, k.dtype, device)

    @property
    def decode_lengths(self) -> torch.Tensor:
        """A decode graph cuts its tiles from these, so a run's later steps change nothing else."""
        return self._captured[True].lengths

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        self._captured[True] = self._blank(max_bs, max_num_tokens, self._key_slots.shape[1])

    def init_prefill_cuda_graph_state(self, *, max_num_tokens: int, max_req_slots: int) -> None:
        self._captured[False] = self._blank(max_req_slots, max_num_tokens, self._key_slots.shape[1])

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if rows := forward_batch.batch_size:
            tokens, keys = len(forward_batch.out_cache_loc), int(forward_batch.seq_lens_cpu.max())
            self._load(self._blank(rows, tokens, keys), forward_batch)
            tiles.cut(self._step)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        step = self._captured[forward_batch.forward_mode.is_decode()]
        self._load(step.first(forward_batch.batch_size), forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        tiles.cut(self._step)

    def _blank(self, rows: int, tokens: int, keys: int) -> Step:
        groups = STATE[Runner].groups
        plan = groups.table if groups else self._no_plan
        return Step.blank(self.tiling, plan, self._page_size, rows, tokens, keys)

    def _load(self, step: Step, batch: Any) -> None:
        decodes, first_planned = batch.forward_mode.is_decode(), NO_PLAN
        if sharing := STATE[Runner].sharing:  # the decode rows follow the prompts
            first_planned = 0 if decodes else len(batch.extend_seq_lens_cpu) - sharing.rows
        new = None if decodes else batch.extend_seq_lens
        step.load(self._key_slots, batch.req_pool_indices, batch.seq_lens, new, first_planned)
        self._step = step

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
        op.step_attention(out, q, keys, values, self._step, scale, value_scale)
        return out.flatten(1)

    forward_decode = forward_extend
