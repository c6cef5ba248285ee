"""Mixed steps that share, through SGLang's own graph runner and FlashAttention backend."""

import pytest

from sglang_mm_resident._engine.sharing import Rule
from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.steps import mixed_graphs
from tests.scheduler.steps import cpu_graphs
from tests.scheduler.steps.test_shared import OTHER_PAGE, PAGE, ask, assert_right, judge, rig, text

__all__ = ["judge", "rig"]

SIZES, SLOTS = [8, 16, 32, 48, 64], 6


@pytest.fixture
def graphs(rig, monkeypatch):
    monkeypatch.setattr(mixed_graphs, "SIZES", (16,))
    monkeypatch.setattr(rig.ours, "pace", None)  # so that a step takes whole prompts
    runner = cpu_graphs.install(rig, monkeypatch, SIZES, SLOTS)
    rig.ours.groups.rule = Rule(0, 0)
    runner._keys_a_token = 10
    yield runner
    rig.clear()


def decoding(rig, *pages):
    reqs = [ask(rig, page, seed, new_tokens=14 + seed) for seed, page in enumerate(pages)]
    return rig.until_cached(reqs)


def mixed_step(rig, graphs, monkeypatch):
    """The graph that it replayed, the keys that it spared, and those that FlashAttention read."""
    replayed, replay = [None], graphs.backend.replay

    def spy(key, *args, **kwargs):
        replayed.append((key.size, key.attention_variant))
        return replay(key, *args, **kwargs)

    before = status.counts["shared.keys_not_read"]
    with monkeypatch.context() as patch:
        patch.setattr(graphs.backend, "replay", spy)
        assert rig.step().forward_mode.is_mixed()
    return replayed[-1], status.counts["shared.keys_not_read"] - before, cpu_graphs.flash_keys[-1]


def test_few_sizes_get_a_second_graph(graphs):
    keys = {(key.size, key.attention_variant) for key in graphs.backend._graphs}
    assert keys == {(size, None) for size in SIZES} | {(16, "shared"), (64, "shared")}
    assert status.counts["shared.mixed.steps"] == 0


def test_one_graph_serves_groups_that_change(rig, graphs, judge, monkeypatch):
    reqs = decoding(rig, PAGE, OTHER_PAGE, PAGE)
    status.counts.clear()
    reqs.append(ask(rig, OTHER_PAGE, 3))
    assert mixed_step(rig, graphs, monkeypatch) == ((16, "shared"), 300, 287)
    reqs += [ask(rig, text("a", 20), 4, new_tokens=1), ask(rig, PAGE, 5, new_tokens=9)]
    assert mixed_step(rig, graphs, monkeypatch) == ((64, "shared"), 580, 27 + 307)
    rig.abort(reqs.pop(0))
    rig.step()
    reqs.append(ask(rig, [], 6))
    assert mixed_step(rig, graphs, monkeypatch) == ((16, "shared"), 580, 7)
    assert status.counts["shared.mixed.replayed_steps"] == status.counts["shared.mixed.steps"] == 3
    rig.drain()
    assert_right(judge, reqs)


@pytest.mark.parametrize(
    ("pages", "tokens", "graph", "spared"),
    [
        ((PAGE, OTHER_PAGE), 7, (16, None), 0),
        ((PAGE, PAGE), 20, (32, None), 0),
        ((PAGE, PAGE), 40, (64, "shared"), 300),
        ((PAGE, PAGE), 70, None, 300),
        ((PAGE,) * SLOTS, 7, None, 1500),
    ],
    ids=["nothing shared", "too much padding", "padding pays", "too long", "too many rows"],
)
def test_which_graph_a_step_takes(rig, graphs, judge, monkeypatch, pages, tokens, graph, spared):
    reqs = [*decoding(rig, *pages), ask(rig, text("new", tokens - 7), 9)]
    *found, read = mixed_step(rig, graphs, monkeypatch)
    assert found == [graph, spared] and (read == tokens) == (spared > 0)
    rig.drain()
    assert_right(judge, reqs)
