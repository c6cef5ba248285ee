"""Prefill once: a request waits while another, its leader, computes a long prefix of its prompt.

A follower keeps its place in the queue, and admission goes on to the requests behind it.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from sglang.srt.managers.scheduler_components.prefill_admission import AddReqResult

from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.seams import Seam
from sglang_mm_resident._srt.shared.prefixes import can_share, common_length, key_of
from sglang_mm_resident._srt.state import STATE

# Fewer tokens than this take less time to prefill than the wait does.
SHORTEST = 256
# Each level of a nested prefix has a leader. A cache that keeps nothing must not make it endless.
MOST_LEADERS = 4
_MOST_SCANNED = 128

_FOLLOWERS = status.Counter("shared.followers", "Requests that waited for another's prefill")
_SAVED = status.Counter("shared.tokens_not_prefilled", "Tokens that followers gained by waiting")


@dataclass(frozen=True)
class Lead:
    start: int  # what was cached at its admission
    outputs: int


@dataclass
class Wait:
    cached: int
    leaders: set[str] = field(default_factory=set)


class Admission:
    def __init__(self) -> None:
        self.scheduler: Any = None
        self.leaders: WeakKeyDictionary[Any, Lead] = WeakKeyDictionary()
        self.waits: WeakKeyDictionary[Any, Wait] = WeakKeyDictionary()
        self.last_follower: Any = None

    def begin_pass(self, scheduler: Any) -> None:
        """A prompt enters the cache with its first token. Aborts and retractions free its row."""
        self.scheduler, self.last_follower = scheduler, None
        for req, lead in list(self.leaders.items()):
            if req.finished() or not req.kv.holds_kv or len(req.output_ids) != lead.outputs:
                del self.leaders[req]

    def outranked(self, req: Any) -> bool:
        """The queue is sorted by priority, so a different one is a lower one."""
        held = self.last_follower
        ranked = self.scheduler.enable_priority_scheduling
        return ranked and held is not None and held.priority != req.priority

    def follows(self, adder: Any, req: Any, cached: int) -> bool:
        wait = self.waits.get(req) or Wait(cached)
        usable = req._compute_max_prefix_len(len(req.full_untruncated_fill_ids))
        for leader, lead in self.leaders.items():
            reach = _long_prefix(leader, lead, req, adder.page_size, usable)
            if adder.tree_cache.supports_mamba():
                branch = adder.mamba_branch_checkpoint_grid and leader.mamba_branching_seqlen
                reach = branch if branch and branch <= reach else 0
            if reach > cached and len(wait.leaders | {leader.rid}) <= MOST_LEADERS:
                wait.leaders.add(leader.rid)
                self.waits[req], self.last_follower = wait, req
                return True
        return False

    def mark_branch(self, adder: Any, leader: Any, lead: Lead, done: int) -> None:
        """Linear layers resume only from a saved state. Have it saved where it spares the most."""
        grid = adder.mamba_branch_checkpoint_grid
        if not grid:
            return
        waiting = itertools.islice(self.scheduler.waiting_queue, _MOST_SCANNED)
        others = (req for req in waiting if req is not leader and can_share(req))
        shared = (
            _long_prefix(leader, lead, req, 1, len(req.origin_input_ids) - 1) for req in others
        )
        # A state can be saved only a whole number of grid steps into a chunk.
        branches = [done + (n - done) // grid * grid for n in shared if n >= done + grid]
        if not branches:
            return
        ranked = enumerate(sorted(branches, reverse=True), 1)
        _, branch = max((count * (branch - lead.start), branch) for count, branch in ranked)
        leader.mamba_branching_seqlen = branch
        if grid < (adder.rem_chunk_tokens or 0) < branch - done:
            adder.rem_chunk_tokens -= adder.rem_chunk_tokens % grid


def seams() -> list[Seam]:
    adder = "sglang.srt.managers.scheduler_components.prefill_admission.PrefillAdder"
    return [
        Seam("sglang.srt.managers.scheduler.Scheduler._get_new_batch_prefill_raw", _begin_pass),
        Seam(f"{adder}.add_one_req", _add, uses=("req",)),
        Seam(f"{adder}.add_chunked_req", _continue, uses=("req",)),
    ]


def start() -> None:
    STATE.put(Admission())
    _FOLLOWERS.add(0)
    _SAVED.add(0)


def _long_prefix(leader: Any, lead: Lead, req: Any, page_size: int, limit: int) -> int:
    """What they share, or 0 if the leader computes little of it."""
    least = lead.start + SHORTEST
    last = slice(least - 1, least)
    if limit < least or leader.origin_input_ids[last] != req.origin_input_ids[last]:
        return 0
    common = common_length(key_of(leader), key_of(req, limit), page_size)
    return common if common >= least else 0


def _begin_pass(original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    if admission := STATE.get(Admission):
        admission.begin_pass(scheduler)
    return original(scheduler, *args, **kwargs)


def _add(original: Callable[..., Any], adder: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    admission = STATE.get(Admission)
    if admission is None or admission.scheduler is None:
        return original(adder, req, *args, **kwargs)
    cached = req.prefix_len + req.host_hit_length
    # Room that was made by preempting others is for this request, now.
    if not adder.preempt_list:
        if admission.outranked(req):
            return AddReqResult.OTHER
        if can_share(req) and admission.follows(adder, req, cached):
            admission.scheduler._drop_unadmitted_match(req)
            return AddReqResult.CONTINUE
    lead = Lead(cached, len(req.output_ids))
    leads = len(req.origin_input_ids) - cached >= SHORTEST and can_share(req)
    if leads:
        admission.mark_branch(adder, req, lead, cached)
    result = original(adder, req, *args, **kwargs)
    if adder.can_run_list and adder.can_run_list[-1] is req:
        if leads:
            admission.leaders[req] = lead
        if wait := admission.waits.pop(req, None):
            _FOLLOWERS.add()
            _SAVED.add(max(cached - wait.cached, 0))
    return result


def _continue(original: Callable[..., Any], adder: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    admission = STATE.get(Admission)
    if admission and (lead := admission.leaders.get(req)):
        admission.mark_branch(adder, req, lead, req.prefix_len)
    return original(adder, req, *args, **kwargs)
