"""Steps a real Scheduler by hand, and checks every forward's positions against the formula."""

import contextlib
import copy
import dataclasses
import itertools
import random
from array import array
from unittest import mock

import torch
from sglang.srt.managers.io_struct import (
    AbortReq,
    ContinueGenerationReqInput,
    PauseGenerationReqInput,
)
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.managers.scheduler import Scheduler, dispatch_event_loop
from sglang.srt.model_executor import forward_batch_info
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, prepare_server_args

from sglang_mm_resident._engine.runner import Runner
from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.compat import IS_1, MultimodalInputs
from sglang_mm_resident._srt.positions.admission import RequestPool
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._state.deltas import pool_of
from sglang_mm_resident.kernels import _positions
from sglang_mm_resident.kernels._step_attention import op as step_op
from sglang_mm_resident.kernels._step_attention import step, tiles
from tests.scheduler import formula

CHUNK = 32
SLOTS = 12
FLAGS = [
    *("--chunked-prefill-size", str(CHUNK)),
    # The older overlap loop forgets its queue of results on entry, so it cannot go turn by turn.
    # There our positions serve stock's mixed chunks.
    *([] if IS_1 else ["--disable-overlap-schedule", "--enable-mixed-chunk"]),
    *("--max-running-requests", str(SLOTS), "--max-total-tokens", "4096", "--log-level", "error"),
]


def interpret(attention):
    """On a CPU that is slow, so only a few tests ask for it."""
    for module in (step_op, step, tiles):
        module.uses_triton = lambda tensor: attention or tensor.is_cuda


def media(parts):
    """What SGLang's processors hand to the scheduler for such a prompt."""
    if not any(isinstance(part, formula.Grid) for part in parts):
        return None
    table = torch.tensor(formula.prompt_positions(parts)).T.contiguous()
    delta = (table.max() + 1 - table.shape[1]).reshape(1, 1)
    return MultimodalInputs(mm_items=[], mrope_positions=table, mrope_position_delta=delta)


class Rig:
    def __init__(self, model, flags):
        args = prepare_server_args(["--model-path", str(model), *FLAGS, *flags])
        args.resolve_once()
        publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
        self.scheduler = Scheduler(args, PortArgs.init_new(args))
        self.scheduler.idle_sleeper = None
        self.runner = self.scheduler.tp_worker.model_runner
        self.table = self.runner.req_to_token_pool
        self.device = self.table.req_to_token.device
        self.scheduler._war_barrier_enabled = self.device.type == "cuda"
        if self.device.type == "cuda":  # a server aborts and retracts on this stream too
            torch.cuda.set_stream(self.scheduler.schedule_stream)
        self.ours = STATE.get(Runner) or Runner()
        if self.ours.groups:  # on a GPU, these few keys would not be worth sharing
            self.ours.groups.rule = dataclasses.replace(self.ours.groups.rule, least_keys=0)
        self._clock = self.ours.clock
        self.lag = int(IS_1)  # the steps whose results are not in yet
        self.expected = {}
        self.forwards = []
        self._names = map(str, itertools.count())
        self._random = random.Random(0)
        self._forward, self.runner.forward = self.runner.forward, self._checked_forward

    @property
    def pool(self):
        return pool_of(self.table)

    def clear(self):
        self.scheduler.abort_request(AbortReq(abort_all=True))
        self.expected.clear()
        self.drain()
        self.forwards.clear()

    def reset(self, backend, runs=False):
        self.clear()
        self.ours.clock = self._clock if runs else None
        if self.ours.pace:
            self.ours.pace.tower_ran = self.ours.pace.hurried = False
        status.counts.clear()
        RequestPool(self.table)
        self.backend = backend
        _positions.uses_triton = lambda _: backend == "triton"
        interpret(False)

    def request(self, *parts, new_tokens=4, tokens=None, sampling=(), **options):
        length = len(formula.prompt_positions(parts))
        ids = array("q", tokens or self._random.choices(range(256), k=length))
        greedy = {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        sampling = SamplingParams(**greedy | dict(sampling))
        sampling.normalize(self.scheduler.tokenizer)
        req = Req(next(self._names), "", ids, sampling, vocab_size=256 + 8, **options)
        req.multimodal_inputs, req.logprob_start_len = media(parts), -1
        req.tokenizer = self.scheduler.tokenizer
        self.expected[req.rid] = lambda index: formula.position(parts, index)
        return req

    def submit(self, req):
        self.scheduler._add_request_to_queue(req)
        return req

    def admit(self, *parts, **options):
        return self.submit(self.request(*parts, **options))

    def step(self):
        """One turn of SGLang's own loop. Under overlap, the next turn takes in its results."""
        scheduler = self.scheduler
        turns = mock.Mock(side_effect=[None, StopIteration])
        with (
            mock.patch.object(scheduler, "process_input_requests", turns),
            scheduler.device_module.StreamContext(getattr(scheduler, "schedule_stream", None)),
            contextlib.suppress(StopIteration),
        ):
            dispatch_event_loop(scheduler)
        return scheduler.last_batch

    def drain(self):
        while self.step() or self.step():
            pass

    def until_cached(self, reqs):
        """Steps until all decode, and the prefix cache has their prompts."""
        while not all(req.output_ids for req in reqs):
            self.step()
        return reqs

    def decoding(self, *prompts):
        """Admit the prompts, and return the batch once it decodes them all."""
        for parts in prompts:
            self.admit(*parts, new_tokens=200)
        while not (batch := self.step()).forward_mode.is_decode():
            pass
        assert len(batch.reqs) == len(prompts)
        return batch

    def retract_all(self):
        self.scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
        self.scheduler.continue_generation(ContinueGenerationReqInput())

    def abort(self, req):
        self.scheduler.abort_request(AbortReq(rid=req.rid))

    def speculate(self, batch, mode, spec_info, widths, **options):
        """Build a speculative forward as SGLang's workers do. Running it would need a GPU."""
        batch = copy.copy(batch)
        batch.forward_mode, batch.spec_info = mode, spec_info
        count = getattr(spec_info, "positions", None)
        count = sum(widths) if count is None else count.numel()
        batch.input_ids = batch.out_cache_loc = batch.seq_lens.new_zeros(count)
        if mode is not ForwardMode.DECODE:
            batch.prefix_lens, batch.extend_lens = batch.seq_lens.tolist(), widths
            batch.extend_num_tokens = count
        forward = self.init_new(batch, **options)
        self.check(forward, widths)
        return forward

    def init_new(self, batch, runner=None, **options):
        return forward_batch_info.ForwardBatch.init_new(
            batch, runner or self.runner, return_hidden_states_before_norm=False, **options
        )

    def check(self, forward, widths, idle=()):
        owners = [rid for rid, n in zip(forward.rids, widths, strict=True) for _ in range(n)]
        indices = forward.positions.tolist()
        got = [tuple(column) for column in forward.mrope_positions.T.tolist()]
        assert forward.mrope_positions.dtype == torch.int64
        assert forward.mrope_positions.is_contiguous()
        assert len(got) == len(indices) >= len(owners)
        for rid, index, position in zip(owners, indices, got, strict=False):
            if rid in self.expected and rid not in idle:
                assert position == self.expected[rid](index), (forward.forward_mode, rid, index)

    def _checked_forward(self, forward_batch, *args, **kwargs):
        ends = forward_batch.seq_lens.tolist()
        widths = forward_batch.extend_seq_lens_cpu or [1] * len(ends)
        linear = [i for end, n in zip(ends, widths, strict=True) for i in range(end - n, end)]
        assert forward_batch.positions.tolist() == linear  # attention and the KV cache use these
        # A row that idles through the end of a run writes to nobody's slot.
        idle = (
            forward_batch.forward_mode.is_decode() and (forward_batch.out_cache_loc == 0).tolist()
        )
        self.check(forward_batch, widths, set(itertools.compress(forward_batch.rids, idle or ())))
        self.forwards.append(forward_batch)
        return self._forward(forward_batch, *args, **kwargs)
