"""An SGLang plugin that spares a CPU server the work that changes none of its roundings."""

import functools

import torch

from tests.server.saboteur import in_worker


def install():
    if in_worker():
        _multiply_in_fp32()
        _skip_padded_queries()


def _multiply_in_fp32():
    """A bf16 product sums in fp32 and rounds once. Without AVX-512, torch's is 8 times slower."""
    from sglang.srt.layers.logits_processor import LogitsProcessor

    @functools.cache
    def packed(weight):
        return torch.ops.mkldnn._reorder_linear_weight(weight.float(), 16)

    def quick(rows, weight, bias=None):
        given = rows.float(), packed(weight), None if bias is None else bias.float()
        return torch.ops.mkldnn._linear_pointwise(*given, "none", [], "").to(rows.dtype)

    def logits(_, hidden_states, lm_head, *more, **options):
        return quick(hidden_states, lm_head.weight)

    torch.nn.functional.linear, LogitsProcessor._compute_lm_head = quick, logits


def _skip_padded_queries():
    """SGLang's torch attention gives each cached token a query, and drops its result."""
    from sglang.srt.layers.attention import torch_native_backend as backend

    attend, cached = backend.scaled_dot_product_attention, []
    extend = backend.TorchNativeAttnBackend.forward_extend

    def note_cached(self, q, k, v, layer, batch, *args, **options):
        cached[:] = batch.extend_prefix_lens.tolist()
        output = extend(self, q, k, v, layer, batch, *args, **options)
        cached.clear()  # rows that share a prefix went to our kernel
        return output

    def attend_to_new(q, k, v, **options):
        if not (start := cached.pop(0) if cached else 0):
            if q.shape[2] == 1:  # Torch would read a KV head again for each of its query heads.
                grouped = q.reshape(*k.shape[:2], -1, q.shape[3])
                return attend(grouped, k, v, **options).reshape(q.shape)
            return attend(q, k, v, **options)
        mask = torch.ones(q.shape[2] - start, k.shape[2], dtype=torch.bool).tril(start)
        q[:, :, start:] = attend(
            q[:, :, start:], k, v, **options | {"attn_mask": mask, "is_causal": False}
        )
        return q

    backend.TorchNativeAttnBackend.forward_extend = note_cached
    backend.scaled_dot_product_attention = attend_to_new
