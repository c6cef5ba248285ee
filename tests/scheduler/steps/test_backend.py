"""Our attention backend in SGLang's own graph runners, judged by Transformers."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.runtime_context import get_exec, get_flags

from sglang_mm_resident._engine.sharing import Rule
from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.steps import backend, decoders, layers
from sglang_mm_resident._srt.steps.backend import StepBackend
from sglang_mm_resident.kernels import _advance, _sample
from sglang_mm_resident.kernels._step_attention import step, tiles
from tests.scheduler.rig import interpret
from tests.scheduler.steps import cpu_graphs
from tests.scheduler.steps.test_shared import (
    OTHER_PAGE,
    PAGE,
    ask,
    assert_right,
    evict_all,
    judge,
    text,
)

__all__ = ["judge"]


@pytest.fixture
def rig(started, monkeypatch):
    """With graphs of both kinds, each larger than most of the steps that it serves."""
    started.reset("torch", runs=True)
    evict_all(started)
    for kernel in (_advance, _sample):  # slow to interpret
        monkeypatch.setattr(kernel, "uses_triton", lambda tensor: tensor.is_cuda)
    monkeypatch.setattr(started.scheduler, "chunked_prefill_size", 2048)
    monkeypatch.setattr(started.ours.groups, "rule", Rule(0, 0))
    monkeypatch.setattr(started.ours, "pace", None)
    monkeypatch.setattr(started.ours.clock, "steps", lambda *_: 3)
    with torch.no_grad():
        cpu_graphs.install(started, monkeypatch, [2, 6], [16, 32, 64], 6)
        for keys in started.runner.token_to_kv_pool.k_buffer:
            keys[1:] = torch.nan  # so that reading one before its step spoils the reply
        yield started
        started.clear()
        for keys in started.runner.token_to_kv_pool.k_buffer:
            keys.zero_()


@pytest.fixture
def replays(rig, monkeypatch):
    """The sizes of the prefill graphs that were replayed, and the decoders that were chosen."""
    seen, choose = SimpleNamespace(sizes=[], decoders=set()), decoders.choose
    graphs = rig.runner.prefill_cuda_graph_runner.backend
    replay = graphs.replay

    def replaying(key, *args, **kwargs):
        seen.sizes.append(key.size)
        return replay(key, *args, **kwargs)

    def choosing(*args):
        seen.decoders.add(type(decoder := choose(*args)))
        return decoder

    monkeypatch.setattr(graphs, "replay", replaying)
    monkeypatch.setattr(decoders, "choose", choosing)
    return seen


def test_the_kernels_follow_a_batch_that_shares_and_changes(rig, judge, replays, monkeypatch):
    reqs = [ask(rig, page, n, new_tokens=17 - 2 * n) for n, page in enumerate((PAGE, [], PAGE))]
    rig.until_cached(reqs)
    status.counts.clear()
    interpret(True)  # only now, since the long prompt would take a while
    reqs += [ask(rig, text("a", 13), 3, new_tokens=2), ask(rig, PAGE, 4, new_tokens=5)]
    rig.drain()
    assert status.counts["shared.mixed.replayed_steps"] == 1 and replays.sizes[-1] == 32
    assert status.counts["shared.decode.steps"] > 0 and replays.decoders == {decoders.Replayed}
    assert_right(judge, reqs)


@pytest.mark.parametrize("fate", ["abort", "retract"])
def test_groups_outlive_the_row_whose_keys_they_read(rig, judge, fate):
    pages = PAGE, OTHER_PAGE, PAGE, OTHER_PAGE, PAGE
    reqs = rig.until_cached([ask(rig, page, n, new_tokens=20) for n, page in enumerate(pages)])
    for seed in (5, 6):
        if fate == "abort":
            rig.abort(reqs.pop(0))
        else:
            rig.retract_all()
        reqs.append(ask(rig, [], seed))
        rig.step(), rig.step()
    rig.drain()
    assert status.counts["shared.keys_not_read"] > 0
    assert_right(judge, reqs)


def test_a_second_turn_reads_what_graphs_wrote(rig, judge, replays):
    other, first = rig.admit(9, new_tokens=40), ask(rig, text("turn", 30), 0, new_tokens=8)
    while not first.finished():
        rig.step()
    second = ask(rig, [*first.origin_input_ids, *first.output_ids], 1)
    rig.drain()
    assert second.cached_tokens >= 37 + 7 and replays.sizes == [64, 16]
    assert_right(judge, [other, first, second])


@pytest.mark.parametrize("tokens", [20, 260], ids=["in place of a graph", "beyond any"])
def test_long_prompts_take_sglangs_attention_and_share_nothing(rig, judge, monkeypatch, tokens):
    reqs = rig.until_cached([ask(rig, PAGE, n, new_tokens=24) for n in range(2)])
    status.counts.clear()
    monkeypatch.setattr(backend, "LONG_PAIRS", 20 * 300 if tokens == 20 else 2**30)
    reqs.append(ask(rig, PAGE + text("more", tokens), 7))
    rig.drain()
    assert (status.counts["attention.long_steps"], status.counts["shared.mixed.steps"]) == (1, 0)
    assert_right(judge, reqs)


def test_a_capture_never_takes_sglangs_attention(rig, monkeypatch):
    monkeypatch.setattr(backend, "LONG_PAIRS", 0)
    for capturing in (True, False):
        monkeypatch.setattr(get_flags().dp, "capturing_prefill_graph", capturing)
        rig.admit(9, new_tokens=1)
        rig.drain()
        assert status.counts["attention.long_steps"] == (not capturing)


def test_steps_with_too_many_rows_for_a_graph_share_too(rig, judge):
    reqs = rig.until_cached([ask(rig, PAGE, n, new_tokens=24) for n in range(7)])
    status.counts.clear()
    reqs.append(ask(rig, OTHER_PAGE[:9], 7))
    rig.drain()
    assert status.counts["shared.mixed.steps"] == 1
    assert_right(judge, reqs)


@pytest.mark.parametrize("broken", ["cut", "load"])
def test_a_wrong_kernel_stops_the_launch(started, monkeypatch, broken):
    def unplanned(given, cut=tiles.cut):
        cut(given)
        given.counts[1] -= 1

    def shifted(given, slots, *rest, load=step.Step.load):
        load(given, slots.roll(1, 1), *rest)

    fault = (tiles, "cut", unplanned) if broken == "cut" else (step.Step, "load", shifted)
    monkeypatch.setattr(*fault)
    interpret(True)
    with pytest.raises(LaunchError, match=r"step attention kernel disagrees.*ATTENTION=0"):
        StepBackend(started.runner)


def test_a_layer_with_a_window_stops_the_launch(started, monkeypatch):
    monkeypatch.setattr(layers.of(started.runner.model)[-1], "sliding_window_size", 64)
    with pytest.raises(LaunchError, match="ATTENTION=0 here: a layer has a window"):
        StepBackend(started.runner)


@pytest.mark.parametrize("cache", [torch.float8_e4m3fn, torch.bfloat16])
def test_a_checkpoints_scales_are_undone_only_where_they_were_applied(started, monkeypatch, cache):
    device, dtype, tokens = started.device, torch.bfloat16, 9
    interpret(False)
    layer = RadixAttention(4, 64, 64**-0.5, 2, layer_id=0)
    layer.k_scale_float, layer.v_scale_float = 0.25, 4.0
    layer.k_scale, layer.v_scale = torch.tensor([0.25, 4.0], device=device)
    pool = MHATokenToKVPool(16, 1, cache, 2, 64, 1, device.type, enable_memory_saver=False)
    slots = torch.arange(1, tokens + 1, device=device)
    table = SimpleNamespace(req_to_token=slots[None].int())
    parts = {"model": layer, "token_to_kv_pool": pool, "req_to_token_pool": table}
    with get_exec().kernel.override(attention_backend="triton"):  # which gets no long prompts
        ours = StepBackend(SimpleNamespace(**parts, runner_ids=None, page_size=1, dtype=dtype))
    row, length = slots.new_zeros(1), slots[-1:]
    batch = ForwardBatch(ForwardMode.EXTEND, 1, slots, row, length, slots, tokens)
    batch.seq_lens_cpu, batch.extend_seq_lens = length.cpu(), length
    # Quarters, which FP8 holds exactly under either scale.
    drawn = torch.randint(-4, 5, (tokens, 8, 64), generator=torch.Generator().manual_seed(0)) / 4
    q, k, v = drawn.split([4, 2, 2], 1)
    right = torch.nn.functional.scaled_dot_product_attention(
        *(each.double().transpose(0, 1) for each in (q, k, v)), is_causal=True, enable_gqa=True
    )
    ours.init_forward_metadata(batch)
    got = ours.forward(*(each.to(device, dtype) for each in (q, k, v)), layer, batch)
    torch.testing.assert_close(
        got.cpu().double(), right.transpose(0, 1).flatten(1), atol=0.01, rtol=0
    )
