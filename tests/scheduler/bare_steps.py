"""One step of each kind, as SGLang's own batch objects, ready for its positions to be computed."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
from sglang.srt.mem_cache.memory_pool import ReqToTokenPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.speculative.dflash_info import DFlashVerifyInput

from sglang_mm_resident._srt.compat import MultimodalInputs
from sglang_mm_resident._srt.positions.admission import RequestPool
from sglang_mm_resident._srt.positions.forward_batch import ResidentForwardBatch

PROMPT_TOKENS = 1227  # a 720p image and 31 text tokens
PREFILL_BUDGET = 16384  # SGLang's --max-prefill-tokens
DRAFT_TOKENS = 4


@dataclass
class Step:
    batch: ScheduleBatch
    fields: dict[str, object]

    def bind(self, *, stock: bool = False) -> Callable[[], torch.Tensor]:
        """The call that `ForwardBatch.init_new` makes for this step's positions."""
        batch, forward_class = self.batch, ResidentForwardBatch.__mro__[1 if stock else 0]
        forward = forward_class(input_ids=None, out_cache_loc=None, seq_lens_sum=0, **self.fields)
        runner = SimpleNamespace(device=batch.device, is_draft_worker=False)
        speculative = batch.spec_info is not None
        compute = (
            forward.compute_spec_mrope_positions
            if speculative
            else forward._compute_mrope_positions
        )

        def positions() -> torch.Tensor:
            compute(runner, batch)
            return forward.mrope_positions

        return positions


def step_of(kind: str, size: int, device: str) -> Step:
    table = ReqToTokenPool(size + 1, 1, device, enable_memory_saver=False)
    RequestPool(table)
    slots = range(1, size + 1)
    if kind in ("prefill", "text prefill"):
        tokens = min(PROMPT_TOKENS, PREFILL_BUDGET // size)
        return _extend(table, [_request(slot, tokens, kind == "prefill") for slot in slots], [])

    running = [_request(slot, PROMPT_TOKENS, True) for slot in slots]
    _extend(table, running, []).bind()()
    if kind == "mixed":
        return _extend(table, [_request(size + 1, PROMPT_TOKENS, True)], running)
    lengths = [PROMPT_TOKENS + 9] * size
    if kind == "decode":
        step = _step(table, ForwardMode.DECODE, running, lengths)
    else:
        step = _step(table, ForwardMode.TARGET_VERIFY, running, lengths)
        drafts = torch.arange(DRAFT_TOKENS, device=device)
        indices = (step.batch.seq_lens[:, None] + drafts).flatten()
        verify = DFlashVerifyInput(torch.zeros_like(indices), indices, DRAFT_TOKENS)
        step.batch.spec_info = step.fields["spec_info"] = verify
    return step


def _request(slot: int, tokens: int, image: bool) -> Req:
    req = Req(str(slot), "", array("q", bytes(8 * tokens)), SamplingParams())
    req.kv.req_pool_idx = slot
    if image:
        random = torch.Generator().manual_seed(slot)
        table = torch.randint(tokens // 2, (3, tokens), generator=random)
        delta = (table.max() + 1 - tokens - slot % 5).reshape(1, 1)
        req.multimodal_inputs = MultimodalInputs(
            mm_items=[], mrope_positions=table, mrope_position_delta=delta
        )
    return req


def _step(table: ReqToTokenPool, mode: ForwardMode, reqs: list[Req], lengths: list[int]) -> Step:
    slots = torch.tensor([req.kv.req_pool_idx for req in reqs])
    shared = {
        "forward_mode": mode,
        "req_pool_indices": slots.to(table.device),
        "seq_lens": torch.tensor(lengths, device=table.device),
        "seq_lens_cpu": torch.tensor(lengths),
    }
    batch = ScheduleBatch(reqs=reqs, req_to_token_pool=table, device=table.device, **shared)
    batch.req_pool_indices_cpu = slots
    batch.multimodal_inputs = [req.multimodal_inputs for req in reqs]
    return Step(batch, shared | {"batch_size": len(reqs)})


def _extend(table: ReqToTokenPool, prefills: Sequence[Req], decodes: Sequence[Req]) -> Step:
    done = [0] * len(prefills) + [PROMPT_TOKENS + 8] * len(decodes)
    new = [len(req.origin_input_ids) for req in prefills] + [1] * len(decodes)
    ends = [a + b for a, b in zip(done, new, strict=True)]
    mode = ForwardMode.MIXED if decodes else ForwardMode.EXTEND
    step = _step(table, mode, [*prefills, *decodes], ends)
    step.batch.prefix_lens, step.batch.extend_lens = done, new
    step.batch.decoding_reqs = list(decodes) or None
    lengths = torch.tensor(new, dtype=torch.int32, device=table.device)
    indices = torch.cat([torch.arange(a, b) for a, b in zip(done, ends, strict=True)])
    step.fields |= {
        "positions": indices.to(table.device),
        "extend_seq_lens": lengths,
        "extend_start_loc": lengths.cumsum(0, dtype=torch.int32) - lengths,
        "extend_seq_lens_cpu": list(new),
        "extend_prefix_lens_cpu": list(done),
    }
    return step
