"""Samples with our two kernels. SGLang's dozens of small launches outlast a small model's step."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers import sampler as stock
from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling.grammar_mask import build_grammar_mask
from sglang.srt.sampling.penalties import _MIN_NEW_TOKENS

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt import selfcheck
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._switches import RUNS
from sglang_mm_resident.kernels import _advance, _sample


def seams() -> list[Seam]:
    target = "sglang.srt.sampling.sampling_pipeline.SamplingPipeline.sample"
    return [Seam(target, _draw, ("logits_output", "forward_batch", "observer", "graph_token_ids"))]


def check_kernels(vocabulary: int, device: torch.device) -> None:
    """All that runs launch."""
    selfcheck.check_samples(
        lambda draw: (_advance.sample(), _sample.sample(draw, vocabulary)),
        *(RUNS, torch.float32, device),
    )


def _draw(
    original: Callable[..., Any], pipeline: Any, logits_output: Any, forward_batch: Any, **more: Any
) -> torch.Tensor:
    logits, info = logits_output.next_token_logits, forward_batch.sampling_info
    extras = pipeline.watermark, more["observer"], more["graph_token_ids"]
    plain = type(pipeline.sampler) is stock.Sampler and all(each is None for each in extras)
    if not (STATE[Runner].clock and plain and _is_ours(logits, forward_batch)):
        return original(pipeline, logits_output, forward_batch, **more)
    if info.facts.all_greedy:  # SGLang's log-probs then ignore the temperature
        temperatures = torch.ones_like(info.temperatures)
        uniforms = temperatures.view(-1)
    else:  # ranks share torch's seed, so they draw alike
        temperatures, uniforms = info.temperatures, torch.rand_like(info.top_ps)
    logprobs = torch.empty_like(uniforms)
    tables = temperatures, info.top_ks, info.top_ps, info.min_ps, *_penalties(info.penalties)
    tokens = _sample.draw_tokens(logits, logprobs, uniforms, _mask(logits, info), *tables)
    if forward_batch.return_logprob:
        logits_output.next_token_logprobs = logprobs
        tops, chosen = forward_batch.top_logprobs_nums, forward_batch.token_ids_logprobs
        if any(tops) or any(each is not None for each in chosen):
            every = (logits / temperatures).log_softmax(1)
            processor = pipeline.sampler.output_logprob_processor
            processor.compute_logprobs(every, tops, chosen, tokens).write_output_to(logits_output)
    return tokens


def _is_ours(logits: torch.Tensor, batch: Any) -> bool:
    """Whether the batch asks for more than an argmax, and only for what our kernels do."""
    info, facts = batch.sampling_info, batch.sampling_info.facts
    if facts.all_greedy and not (facts.edits_logits or batch.return_logprob):
        return False
    others = (
        facts.seeded or facts.logit_bias or facts.custom_logit_processor or facts.sanitize,
        facts.truncates and not 0 < (facts.max_top_k or 0) <= _sample.LARGEST_K,
        facts.penalties and info.penalties.kinds & _MIN_NEW_TOKENS,
        info.sampling_mask_batch_indices is not None,
        stock.SGLANG_RETURN_ORIGINAL_LOGPROB or stock.SYNC_TOKEN_IDS_ACROSS_TP,
        facts.grammar and get_parallel().tp_size > 1,  # SGLang then has the ranks compare tokens
    )
    whole = logits.shape == (len(info.top_ks), info.vocab_size) and logits.is_contiguous()
    return whole and logits.dtype == torch.float32 and not any(others)


def _penalties(rows: Any) -> tuple[torch.Tensor, ...]:
    if rows is None or (tables := rows.pool.live_tables()) is None:
        return ()
    slots = rows.penalty_indices
    if len(slots) < rows.batch_size:
        slots = slots.new_full((rows.batch_size,), -1).index_put_((rows.rows,), slots)
    return _sample.Penalties(slots, tables.counts, tables.lens, tables.params)


def _mask(logits: torch.Tensor, info: Any) -> torch.Tensor | None:
    """One that is not xgrammar's plain bits is applied here, by its own backend."""
    mask = build_grammar_mask(info.grammars, vocab_size=info.vocab_size, device=info.device)
    if mask is None:
        return None
    bits = len(logits), -(-info.vocab_size // 32)
    if (mask.vocab_mask.dtype, mask.vocab_mask.shape) == (torch.int32, bits):
        return mask.vocab_mask
    mask.apply(logits)
    return None
