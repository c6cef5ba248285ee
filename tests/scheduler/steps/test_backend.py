"""Our attention backend in SGLang's own graph runners, judged by Transformers."""

from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

from sglang_mm_resident._engine.sharing import Groups, Rule
from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._srt import status
from sglang_mm_resident._srt.steps import decoders, layers
from sglang_mm_resident._srt.steps.backend import StepBackend
from sglang_mm_resident.kernels import _advance, _sample
from sglang_mm_resident.kernels._step_attention import op, step, tiles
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


def interpret(patch, really, modules=(op, step, tiles)):
    for module in modules:
        patch.setattr(module, "uses_triton", lambda tensor: really or tensor.is_cuda)


@pytest.fixture
def rig(started, monkeypatch):
    """With graphs of both kinds, each larger than most of the steps that it serves."""
    started.reset("torch", runs=True)
    evict_all(started)
    interpret(monkeypatch, False, (op, step, tiles, _advance, _sample))
    backend, ours = StepBackend(started.runner), started.ours
    monkeypatch.setattr(started.runner, "attn_backend", backend)
    monkeypatch.setattr(started.scheduler, "chunked_prefill_size", 2048)
    groups = Groups(backend.tiling, Rule(0, 0), started.device)
    for name, value in {"groups": groups, "split": None, "attends": True, "pace": None}.items():
        monkeypatch.setattr(ours, name, value)
    monkeypatch.setattr(ours.clock, "steps", lambda *_: 3)
    monkeypatch.setattr(op, "step_attention", cpu_graphs.kernel(op.step_attention))
    monkeypatch.setattr(tiles, "cut", cpu_graphs.kernel(tiles.cut))
    with torch.no_grad():
        cpu_graphs.capture_decode(started, monkeypatch, [2, 6])
        cpu_graphs.capture_prefill(started, monkeypatch, [16, 32, 64], 6)
        for keys in started.runner.token_to_kv_pool.k_buffer:
            keys[1:] = torch.nan  # so that reading one before its step spoils the reply
        yield started
        started.clear()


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
    interpret(monkeypatch, True)  # only now, since the long prompt would take a while
    reqs += [ask(rig, text("a", 13), 3, new_tokens=2), ask(rig, PAGE, 4, new_tokens=5)]
    rig.drain()
    assert status.counts["shared.mixed.steps"] == 1 and replays.sizes[-1] == 32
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


def test_steps_too_large_for_a_graph_share_too(rig, judge):
    reqs = rig.until_cached([ask(rig, PAGE, n, new_tokens=24) for n in range(7)])
    status.counts.clear()
    reqs.append(ask(rig, OTHER_PAGE, 7))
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
    with pytest.raises(LaunchError, match=r"step attention kernel disagrees.*ATTENTION=0"):
        StepBackend(started.runner)


def test_a_layer_with_a_window_stops_the_launch(started, monkeypatch):
    monkeypatch.setattr(layers.of(started.runner.model)[-1], "sliding_window_size", 64)
    with pytest.raises(LaunchError, match="cannot serve this model: a layer has a window"):
        StepBackend(started.runner)


@pytest.mark.parametrize("cache", [torch.float8_e4m3fn, torch.bfloat16])
def test_a_checkpoints_scales_are_undone_only_where_they_were_applied(started, monkeypatch, cache):
    device, dtype, tokens = started.device, torch.bfloat16, 9
    interpret(monkeypatch, False)
    layer = RadixAttention(4, 64, 64**-0.5, 2, layer_id=0)
    layer.k_scale_float, layer.v_scale_float = 0.25, 4.0
    layer.k_scale, layer.v_scale = torch.tensor([0.25, 4.0], device=device)
    pool = MHATokenToKVPool(16, 1, cache, 2, 64, 1, device.type, enable_memory_saver=False)
    slots = torch.arange(1, tokens + 1, device=device)
    table = SimpleNamespace(req_to_token=slots[None].int())
    parts = {"model": layer, "token_to_kv_pool": pool, "req_to_token_pool": table}
    backend = StepBackend(SimpleNamespace(**parts, runner_ids=None, page_size=1, dtype=dtype))
    row, length = slots.new_zeros(1), slots[-1:]
    batch = ForwardBatch(ForwardMode.EXTEND, 1, slots, row, length, slots, tokens)
    batch.seq_lens_cpu, batch.extend_seq_lens = length.cpu(), length
    # Quarters, which FP8 holds exactly under either scale.
    drawn = torch.randint(-4, 5, (tokens, 8, 64), generator=torch.Generator().manual_seed(0)) / 4
    q, k, v = drawn.split([4, 2, 2], 1)
    right = torch.nn.functional.scaled_dot_product_attention(
        *(each.double().transpose(0, 1) for each in (q, k, v)), is_causal=True, enable_gqa=True
    )
    backend.init_forward_metadata(batch)
    got = backend.forward(*(each.to(device, dtype) for each in (q, k, v)), layer, batch)
    torch.testing.assert_close(
        got.cpu().double(), right.transpose(0, 1).flatten(1), atol=0.01, rtol=0
    )
