"""SGLang's data-parallel controller, with our choice of rank. Every request passes through it,
whichever tokenizer worker it came from.
"""

import dataclasses
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from sglang.srt.arg_groups import overrides
from sglang.srt.managers.data_parallel_controller import DataParallelController
from sglang.srt.managers.io_struct import FlushCacheReqInput

from sglang_mm_resident._srt import metrics, status
from sglang_mm_resident._srt.front import shared_counts
from sglang_mm_resident._srt.replicas import why_not
from sglang_mm_resident._srt.replicas.parts import Media, Part, parts_of
from sglang_mm_resident._srt.replicas.policy import Load, Policy

_OUTCOMES = {
    "hits": status.Counter("replicas.hits", "Requests sent to the rank that holds most of them"),
    "spills": status.Counter("replicas.spills", "Requests sent past that rank, for its load"),
    "misses": status.Counter("replicas.misses", "Requests that no rank was better placed for"),
}


class ResidentController(DataParallelController):
    _policy: Policy | None = None

    def __init__(self, server_args: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(server_args, *args, **kwargs)
        if not why_not(server_args):
            config = overrides.resolving_view(server_args)
            self._policy, self._prefixes = Policy(len(self.workers)), not config.disable_radix_cache
            _start_counting(config)

    def round_robin_scheduler(self, req: Any) -> None:
        if self._policy is None:
            return super().round_robin_scheduler(req)
        parts, now, rank = _parts(req, self._prefixes), time.time(), req.routed_dp_rank
        session = getattr(req, "session_params", None)
        if rank is None and session and session.id is not None:
            rank = hash(str(session.id)) % len(self.workers)  # only that rank has its history
        if rank is None:
            rank, outcome = self._policy.choose(parts, self._loads(), now)
            _OUTCOMES[outcome].add()
        elif 0 <= rank < len(self.workers):  # SGLang refuses any other
            self._policy.record(rank, parts, now)
        self.round_robin_counter = rank
        super().round_robin_scheduler(req)

    def send_control_message(self, obj: Any) -> None:
        if self._policy and isinstance(obj, FlushCacheReqInput):
            self._policy.forget()
        super().send_control_message(obj)

    def _loads(self) -> list[Load]:
        loads = [Load()] * len(self.workers)
        for one in self.load_snapshot_reader.read_all():
            loads[one.dp_rank] = Load(one.num_running_reqs + one.num_waiting_reqs, one.timestamp)
        return loads


def _parts(req: Any, prefixes: bool) -> list[Part]:
    items = req.mm_inputs.mm_items if req.mm_inputs else ()
    # Some of SGLang's processors leave media unnamed, and then all images look alike.
    if req.input_ids is None or not all(item.identity and item.offsets for item in items):
        return []
    media = (Media(item.offsets[0][0], item.offsets[-1][1] + 1, item.identity) for item in items)
    tenant = repr([getattr(req, name, None) for name in ("cache_salt", "extra_key", "lora_id")])
    return parts_of(tenant, req.input_ids, media, prefixes)


def _start_counting(config: Any) -> None:
    shared_counts.start(shared=True)
    status.zero("replicas")
    if config.enable_metrics:
        # SGLang has no collector in this process.
        labels = {"model_name": config.served_model_name, **(config.extra_metric_labels or {})}
        collector = SimpleNamespace(labels=labels, _counter_cls=None, _gauge_cls=None)
        metrics.Exporter(collector, lambda: dict(status.counts)).start()


def count_every_step(original: Callable[..., None], scheduler: Any) -> None:
    """SGLang's load report counts the running batch, which a mixed step empties.

    A rank would look idle just while it is busiest, and draw every new request.
    """
    original(scheduler)
    if not why_not(scheduler.server_args):
        scheduler.load_inquirer = dataclasses.replace(
            scheduler.load_inquirer, get_running_batch=lambda: _admitted(scheduler)
        )


def _admitted(scheduler: Any) -> Any:
    running, step = scheduler.running_batch, scheduler.cur_batch_for_debug
    if step is None or not step.forward_mode.is_extend():
        return running
    return SimpleNamespace(reqs={req for req in (*running.reqs, *step.reqs) if not req.finished()})
