"""Requests that share a prefix: who waits, and what is prefilled and read."""

import random
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.mem_cache.base_prefix_cache import EvictParams

from bench.harness.judge import Judge
from sglang_mm_resident._engine.sharing import Rule
from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.steps import leaders, media_end


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


PAGE, OTHER_PAGE = text("page", 300), text("other", 280)


@pytest.fixture(scope="module")
def judge(started):
    return Judge(started.runner.model_config.model_path, str(started.runner.dtype)[len("torch.") :])


@pytest.fixture
def rig(started, monkeypatch):
    started.reset("torch")
    evict_all(started)
    monkeypatch.setattr(started.scheduler, "chunked_prefill_size", 2048)
    with torch.no_grad():
        yield started


def evict_all(rig):
    rig.scheduler.tree_cache.evict(EvictParams(num_tokens=4096))


def ask(rig, prefix, seed, **options):
    tokens = [*prefix, seed, *text(seed, 6)]
    return rig.admit(len(tokens), tokens=tokens, **options)


def prefilled(rig, reqs):
    rig.drain()
    return sum(len(req.origin_input_ids) - req.cached_tokens for req in reqs)


def assert_right(judge, reqs):
    for req in reqs:
        found = judge.verdict([list(req.origin_input_ids)], list(req.output_ids), None)
        assert req.finished() and found.right, (req.rid, found)


class TestPrefillOnce:
    @pytest.mark.parametrize("chunk", [2048, 128])
    def test_each_distinct_token_is_prefilled_once(self, rig, judge, chunk):
        rig.scheduler.chunked_prefill_size = chunk
        reqs = [ask(rig, PAGE, seed) for seed in range(4)]
        assert prefilled(rig, reqs) == 300 + 4 * 7
        assert status.counts["shared.followers"] == 3
        assert status.counts["shared.tokens_not_prefilled"] == 3 * (300 if chunk > 300 else 44)
        assert_right(judge, reqs)

    def test_unrelated_requests_pass_and_followers_keep_their_place(self, rig):
        leader, first, second = (ask(rig, PAGE, seed) for seed in range(3))
        other, follower = ask(rig, OTHER_PAGE, 3), ask(rig, OTHER_PAGE, 4)
        short = [ask(rig, PAGE[:200], seed) for seed in (5, 6)]
        assert rig.step().reqs == [leader, other, *short]
        assert list(rig.scheduler.waiting_queue) == [first, second, follower]

    def test_each_level_of_a_nested_prefix_has_one_leader(self, rig, judge):
        prefixes = [PAGE, PAGE + OTHER_PAGE, PAGE + OTHER_PAGE, PAGE, PAGE + OTHER_PAGE]
        reqs = [ask(rig, prefix, seed) for seed, prefix in enumerate(prefixes)]
        assert prefilled(rig, reqs) == 300 + 280 + 5 * 7
        assert_right(judge, reqs)

    @pytest.mark.parametrize("name", ["cache_salt", "extra_key"])
    def test_salts_and_adapters_share_nothing(self, rig, name):
        reqs = [ask(rig, PAGE, seed, **{name: f"tenant {seed}"}) for seed in range(3)]
        assert rig.step().reqs == reqs
        assert prefilled(rig, reqs) == 3 * 307
        assert status.counts["shared.keys_not_read"] == 0

    def test_a_request_for_prompt_logprobs_does_not_wait(self, rig):
        reqs = [ask(rig, PAGE, 0), ask(rig, PAGE, 1, return_logprob=True)]
        reqs[1].logprob_start_len = 0
        assert rig.step().reqs == reqs

    def test_no_lower_priority_passes_a_follower(self, rig, monkeypatch):
        leader, follower, peer = ask(rig, PAGE, 0), ask(rig, PAGE, 1), ask(rig, [], 2)
        lower = ask(rig, [], 3)
        leader.priority = follower.priority = peer.priority = 5
        lower.priority = 1
        monkeypatch.setattr(rig.scheduler, "enable_priority_scheduling", True)
        assert rig.step().reqs == [leader, peer]
        assert rig.step().forward_mode.is_decode()  # the leader's result is not in yet
        assert rig.step().reqs[:2] == [follower, lower]

    @pytest.mark.parametrize("steps", [1, 3])
    @pytest.mark.parametrize("fate", ["abort", "retract", "evict"])
    def test_followers_outlive_their_leader(self, rig, judge, steps, fate):
        rig.scheduler.chunked_prefill_size = 128
        leader, *followers = (ask(rig, PAGE, seed) for seed in range(3))
        for _ in range(steps):
            rig.step()
        if fate == "abort":
            rig.abort(leader)
        else:
            rig.retract_all()
        if fate == "evict":
            evict_all(rig)
        rig.drain()
        assert_right(judge, followers)

    def test_a_cache_that_keeps_nothing_delays_nobody_for_long(self, rig, monkeypatch):
        monkeypatch.setenv("SGLANG_RADIX_FORCE_MISS", "1")
        reqs = [ask(rig, PAGE, seed, new_tokens=1) for seed in range(leaders.MOST_LEADERS + 3)]
        for _ in range(2 * (leaders.MOST_LEADERS + 1)):  # a step, and its result
            rig.step()
        assert all(req.finished() for req in reqs)

    @pytest.mark.parametrize(("done", "branch", "chunk"), [(0, 576, 192), (500, 564, 230)])
    def test_a_linear_state_is_saved_where_it_spares_most(self, rig, done, branch, chunk):
        prefixes = [PAGE + OTHER_PAGE, PAGE, PAGE + OTHER_PAGE, PAGE + OTHER_PAGE, OTHER_PAGE]
        leader, *_ = [ask(rig, prefix, seed) for seed, prefix in enumerate(prefixes)]
        adder = SimpleNamespace(mamba_branch_checkpoint_grid=64, rem_chunk_tokens=230)
        admission = leaders.Leaders()
        admission.begin_pass(rig.scheduler)
        admission.mark_branch(adder, leader, leaders.Lead(0, 0), done)
        assert (leader.mamba_branching_seqlen, adder.rem_chunk_tokens) == (branch, chunk)

    @pytest.mark.parametrize(
        ("changes", "depth"),
        [
            ({}, 960),
            ({"extend_end": 900}, None),  # a later chunk gets nearer
            ({"prefix_len": 300, "extend_end": 970}, 940),  # none does
            ({"prefix_len": 970}, None),
            ({"prefix_len": 900, "mamba_branching_seqlen": 640}, 964),
            ({"mamba_branching_seqlen": 640}, None),
            ({"seqlen": 1126}, None),
            ({"sampling_params": SimpleNamespace(max_new_tokens=0)}, None),
            ({"multimodal_inputs": None}, None),
        ],
    )
    def test_with_nobody_waiting_it_is_saved_where_the_media_end(self, changes, depth):
        items = [SimpleNamespace(offsets=spans) for spans in ([(5, 400)], [(410, 999)], None)]
        fields = {"prefix_len": 0, "extend_end": 1125, "seqlen": 1125}
        req = SimpleNamespace(mamba_branching_seqlen=None, **fields)
        req.multimodal_inputs = SimpleNamespace(mm_items=items)
        req.sampling_params = SimpleNamespace(max_new_tokens=1)
        vars(req).update(changes)
        assert media_end.depth_to_save(req, 0, 64) == depth


class TestReadOnce:
    def spared_by_step(self, rig):
        found = []
        while True:
            before = status.counts["shared.keys_not_read"]
            if not (batch := rig.step()):
                return found
            if batch.forward_mode.is_decode():
                found.append(status.counts["shared.keys_not_read"] - before)

    def test_groups_form_shrink_and_dissolve(self, rig, judge, monkeypatch):
        monkeypatch.setattr(rig.ours.groups, "rule", Rule(0, 0))
        lives = [(PAGE, 20), (OTHER_PAGE, 14), (PAGE, 17), ([], 23), (OTHER_PAGE, 11), (PAGE, 8)]
        reqs = [ask(rig, page, i, new_tokens=n) for i, (page, n) in enumerate(lives)]
        rig.until_cached(reqs)
        spared = list(dict.fromkeys(self.spared_by_step(rig)))
        assert spared == [2 * 300 + 280, 300 + 280, 300, 0]
        assert_right(judge, reqs)

    def test_nested_prefixes_with_retraction_and_a_late_comer(self, rig, judge):
        prefixes = [PAGE + OTHER_PAGE, PAGE, PAGE + OTHER_PAGE, PAGE + text("own", 40)]
        reqs = [ask(rig, prefix, seed, new_tokens=24) for seed, prefix in enumerate(prefixes)]
        while not status.counts["shared.keys_not_read"]:
            rig.step()
        rig.retract_all()
        reqs.append(ask(rig, PAGE + OTHER_PAGE, 9, new_tokens=24))
        assert max(self.spared_by_step(rig)) == 4 * 300 + 2 * 280
        assert_right(judge, reqs)

    def test_a_mixed_step_reads_once_for_its_decode_rows(self, rig, judge, monkeypatch):
        monkeypatch.setattr(rig.ours, "pace", None)  # so that a step takes whole prompts
        reqs = [ask(rig, PAGE, seed, new_tokens=12) for seed in range(3)]
        rig.until_cached(reqs)
        status.counts.clear()
        reqs += [ask(rig, OTHER_PAGE[:40], 3), ask(rig, PAGE, 4)]
        assert rig.step().extend_lens == [47, 7, 1, 1, 1]
        assert status.counts["shared.mixed.steps"] == 1
        assert status.counts["shared.keys_not_read"] == 2 * 300
        rig.drain()
        assert_right(judge, reqs)

    def test_a_small_gain_is_left_to_stock(self, rig, monkeypatch):
        monkeypatch.setattr(rig.ours.groups, "rule", Rule(300, 0))
        for seed, life in enumerate((9, 9, 5)):
            ask(rig, PAGE, seed, new_tokens=life)
        assert set(self.spared_by_step(rig)) == {600, 0}
