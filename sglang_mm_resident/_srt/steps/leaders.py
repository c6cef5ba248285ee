"""Prefill once: a request waits while another, its leader, computes a long prefix of its prompt.

A follower keeps its place in the queue, and admission goes on to the requests behind it.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from sglang_mm_resident._srt.steps import counters
from sglang_mm_resident._srt.steps.prefixes import can_share, common_length, key_of

# Fewer tokens than this take less time to prefill than the wait does.
SHORTEST = 256
# Each level of a nested prefix has a leader. A cache that keeps nothing must not make it endless.
MOST_LEADERS = 4
_MOST_SCANNED = 128


@dataclass(frozen=True)
class Lead:
    start: int  # what was cached at its admission
    outputs: int


@dataclass
class Wait:
    cached: int
    leaders: set[str] = field(default_factory=set)


class Leaders:
    def __init__(self, on: bool = False) -> None:
        self.on = on  # or nobody leads, and so nobody follows
        self.scheduler: Any = None
        self.leads: WeakKeyDictionary[Any, Lead] = WeakKeyDictionary()
        self.waits: WeakKeyDictionary[Any, Wait] = WeakKeyDictionary()
        self.last_follower: Any = None

    def begin_pass(self, scheduler: Any) -> None:
        """A prompt enters the cache with its first token. Aborts and retractions free its row."""
        self.scheduler, self.last_follower = scheduler, None
        for req, lead in list(self.leads.items()):
            if req.finished() or not req.kv.holds_kv or len(req.output_ids) != lead.outputs:
                del self.leads[req]

    def outranked(self, req: Any) -> bool:
        """The queue is sorted by priority, so a different one is a lower one."""
        held = self.last_follower
        ranked = self.scheduler.enable_priority_scheduling
        return ranked and held is not None and held.priority != req.priority

    def follows(self, adder: Any, req: Any, cached: int) -> bool:
        if not (self.leads and can_share(req)):
            return False
        wait = self.waits.get(req) or Wait(cached)
        usable = req._compute_max_prefix_len(len(req.full_untruncated_fill_ids))
        for leader, lead in self.leads.items():
            reach = _long_prefix(leader, lead, req, adder.page_size, usable)
            if adder.tree_cache.supports_mamba():
                branch = adder.mamba_branch_checkpoint_grid and leader.mamba_branching_seqlen
                reach = branch if branch and branch <= reach else 0
            if reach > cached and len(wait.leaders | {leader.rid}) <= MOST_LEADERS:
                wait.leaders.add(leader.rid)
                self.waits[req], self.last_follower = wait, req
                return True
        return False

    def lead_of(self, req: Any, cached: int) -> Lead | None:
        leads = self.on and len(req.origin_input_ids) - cached >= SHORTEST and can_share(req)
        return Lead(cached, len(req.output_ids)) if leads else None

    def admitted(self, req: Any, lead: Lead | None, cached: int) -> None:
        if lead:
            self.leads[req] = lead
        if wait := self.waits.pop(req, None):
            counters.FOLLOWERS.add()
            counters.NOT_PREFILLED.add(max(cached - wait.cached, 0))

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


def _long_prefix(leader: Any, lead: Lead, req: Any, page_size: int, limit: int) -> int:
    """What they share, or 0 if the leader computes little of it."""
    least = lead.start + SHORTEST
    last = slice(least - 1, least)
    if limit < least or leader.origin_input_ids[last] != req.origin_input_ids[last]:
        return 0
    common = common_length(key_of(leader), key_of(req, limit), page_size)
    return common if common >= least else 0
