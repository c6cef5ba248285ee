"""Our vision tower on SGLang's modules, judged by Transformers' in fp32."""

import contextlib
import inspect
import pkgutil
import types
import weakref
from collections import defaultdict
from unittest import mock

import pytest
import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context
from torch.utils._python_dispatch import TorchDispatchMode

from bench.kernels import tower_models
from sglang_mm_resident import _switches, kernels
from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._srt import compat, seams, status
from sglang_mm_resident._srt import tower as hooks
from sglang_mm_resident._srt.fixes import video_frame_attention
from sglang_mm_resident._srt.state import STATE
from sglang_mm_resident._srt.tower import rules
from sglang_mm_resident._vision.tower import graphs, tables
from sglang_mm_resident._vision.tower.layout import Room, Tiling
from sglang_mm_resident._vision.tower.tower import Towers
from sglang_mm_resident.kernels import _backend
from tests.server.tower_graphs import Rerun

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
# Flash attention has no fp32.
DTYPE, ERROR = (torch.float16, 3e-3) if GPU else (torch.float32, 3e-6)
BATCHES = [
    [[1, 16, 16]],  # whole windows, and no padding
    [[1, 10, 22], [3, 4, 6], [1, 2, 2]],  # edge windows and a clip
    [[1, 22, 10]],
    [[1, 2, 2]],
    [[40, 2, 2]],  # too many frames for one graph
    [[1, 2, 160]],  # too many windows
    [[1, 36, 30]],  # too many rows
    [[2, 14, 16], [2, 20, 20], [1, 4, 2]],  # each frame would fit, but not all
]
WHY_NO_GRAPHS = rules.why_no_graphs
families = pytest.mark.parametrize(
    "family", [name for name in tower_models.FAMILIES if compat.IS_1 or "qwen" in name]
)
# Two heads, of the real size.
NARROW = dict(depth=3, num_heads=2, intermediate_size=64, out_hidden_size=48)
SMALL = {
    "qwen2-vl": dict(depth=2, num_heads=2, embed_dim=160, hidden_size=48),
    "qwen2.5-vl": dict(NARROW, hidden_size=160, fullatt_block_indexes=[1]),
    "qwen3-vl": dict(
        NARROW, hidden_size=144, deepstack_visual_indexes=[0, 2], num_position_embeddings=64
    ),
    "glm4v": dict(NARROW, hidden_size=256, image_size=112),
    "glm-ocr": dict(NARROW, hidden_size=128, projection_intermediate_size=144),
    "paddleocr-vl": dict(
        NARROW, num_hidden_layers=3, num_attention_heads=2, hidden_size=144, image_size=112
    ),
}


@pytest.fixture(autouse=True)
def worker(monkeypatch):
    monkeypatch.delenv(_switches.TOWER.variable, raising=False)
    monkeypatch.setattr(status, "counts", defaultdict(int))
    monkeypatch.setattr(status, "facts", {})
    monkeypatch.setattr(STATE, "_parts", {})
    monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())
    for seam in hooks.seams():
        monkeypatch.setattr(seam.target, inspect.unwrap(pkgutil.resolve_name(seam.target)))
    monkeypatch.setattr(graphs, "SIZES", (32, 64, 96))
    if not GPU:
        monkeypatch.setattr(_backend, "INTERPRETING", False)  # the twins are far quicker
        monkeypatch.setattr(graphs, "Recorder", Rerun)
        monkeypatch.setattr(rules, "why_no_graphs", lambda _: None)
    with tower_models.one_rank(DEVICE):
        yield


class Doubling(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer
        self.weight, self.bias = layer.weight, layer.bias
        for parameter in layer.parameters():
            parameter.data /= 2

    def forward(self, x):
        return 2 * self.base_layer(x)[0], None


def build(family, dtype=DTYPE):
    source = tower_models.reference(family, DEVICE, **SMALL[family])
    return source, tower_models.stock(family, source, dtype)


def serve(tower):
    seams.install([*hooks.seams(), *video_frame_attention.seams()])
    stage = types.SimpleNamespace(is_first_rank=True)
    hooks.prepare(types.SimpleNamespace(model=tower, is_draft_worker=False, pp_group=stage))


def report():
    return status.snapshot(0)["tower"]


def error(source, tower, grids):
    grid = torch.tensor(grids)
    patches = tower_models.patches_for(source, grid)
    return tower_models.error(tower(patches, grid), tower_models.truth(source, patches, grid))


@families
def test_embeddings_are_those_of_transformers(family):
    source, tower = build(family)
    serve(tower)
    for grids in BATCHES:
        assert error(source, tower, grids) < ERROR, grids
    assert report()["enabled"]
    runs = report()["graph_replays"], report()["eager_runs"]
    assert runs == ((8, 3) if family == "qwen2.5-vl" else (7, 2))
    assert report()["calls"] == sum(runs)


@families
def test_many_small_images_take_several_graphs(family):
    source, tower = build(family)
    serve(tower)
    assert error(source, tower, [[1, 8, 8], [1, 4, 8], [1, 8, 16]] * 3) < ERROR
    assert (report()["graph_replays"], report().get("eager_runs", 0)) == (2, 0)


@families
def test_the_kernels_give_the_same(family, monkeypatch):
    source, tower = build(family)
    serve(tower)
    monkeypatch.setattr(_backend, "INTERPRETING", not GPU)
    assert error(source, tower, [[1, 10, 4], [2, 2, 4]]) < ERROR


@families
def test_layers_that_we_may_not_look_into_give_the_same(family):
    """As under LoRA: each layer does more than its weight and bias say."""
    source, tower = build(family)
    for name, layer in list(tower.named_modules()):
        if isinstance(layer, LinearBase):
            tower.set_submodule(name, Doubling(layer))
    serve(tower)
    assert error(source, tower, BATCHES[1]) < ERROR
    assert report()["calls"] == 1


@families
def test_in_bf16_it_is_as_close_to_fp32_as_stock_is(family):
    source, tower = build(family, torch.bfloat16)
    stock = error(source, tower, [[1, 20, 26]])
    serve(tower)
    assert error(source, tower, [[1, 20, 26]]) <= stock


@families
def test_a_result_outlives_later_calls_and_a_nan_spoils_none(family):
    source, tower = build(family)
    serve(tower)
    grid = torch.tensor([[1, 10, 12]])
    patches = tower_models.patches_for(source, grid)
    first = tower(patches, grid)
    kept = first.clone()
    assert tower(patches * torch.nan, grid).isnan().all()
    assert torch.equal(first, kept)
    assert first.untyped_storage().nbytes() == first.nbytes
    assert error(source, tower, [[1, 4, 6]]) < ERROR


@families
@pytest.mark.parametrize("in_place", [True, False])
def test_new_weights_take_effect_with_no_flush(family, in_place):
    source, tower = build(family)
    serve(tower)
    error(source, tower, BATCHES[1])
    for weight in source.parameters():
        weight.data = weight.data.flip(0)
    fresh = tower_models.stock(family, source, DTYPE)
    captured = STATE.get(Towers)[tower].graphs._graphs
    tower.load_state_dict(fresh.state_dict(), assign=not in_place)
    assert error(source, tower, BATCHES[1]) < ERROR
    assert (STATE.get(Towers)[tower].graphs._graphs is captured) == in_place


def test_a_split_tower_is_captured_with_its_ranks_and_keeps_its_graphs():
    source, tower = build("qwen3-vl")
    serve(tower)
    ours, capturing = STATE[Towers][tower], mock.MagicMock()
    ours.forward.layers = ours.forward.layers._replace(capturing_ranks=capturing)
    for split in (False, True):
        ours.release()
        ours.forward.split = split
        assert error(source, tower, BATCHES[1]) < ERROR
        assert capturing.return_value.__exit__.call_count == split
    ours.release()
    assert error(source, tower, BATCHES[1]) < ERROR and capturing.call_count == 1


class NoReads(TorchDispatchMode):
    """What would wait for a GPU, as far as the CPU can tell."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not waits.intersection(op.tags), op
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def no_waiting():
    if GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        with contextlib.nullcontext() if GPU else NoReads():
            yield
    finally:
        if GPU:
            torch.cuda.set_sync_debug_mode("default")


@families
def test_nothing_waits_for_the_device_even_on_a_new_grid(family, monkeypatch):
    source, tower = build(family)
    if not GPU:  # its attention reads the bounds, unlike a GPU's
        monkeypatch.setattr(
            hooks, "LAYERS", hooks.LAYERS._replace(attention=lambda _: lambda qkv, *_: qkv[:, 2])
        )
    serve(tower)
    for grid in map(torch.tensor, BATCHES):
        patches = tower_models.patches_for(source, grid)
        with no_waiting():
            tower(patches, grid)
    with pytest.raises((RuntimeError, AssertionError)), no_waiting():
        patches.max().item()


@pytest.mark.parametrize(
    ("grids", "rows", "fault"),
    [([[1, 4, 4]], 12, "need patches"), ([[1, 3, 4]], 12, "divides"), ([[0, 4, 4]], 0, "positive")],
)
def test_a_grid_that_does_not_fit_is_refused(grids, rows, fault):
    _, tower = build("qwen2.5-vl")
    serve(tower)
    with pytest.raises(ValueError, match=fault):
        tower(torch.zeros(rows, 1176), torch.tensor(grids))


def test_tables_are_reused_within_their_bound(monkeypatch):
    monkeypatch.setattr(tables, "CACHE_BYTES", 4000)
    cache = tables.TableCache(Tiling(2, 4), DEVICE)
    favourite, other = cache.get(((4, 4),)), cache.get(((2, 2),))
    for width in (*range(4, 40, 2), 400):
        cache.get(((2, width),))
        assert cache.get(((4, 4),)) is favourite
        assert 0 < cache.bytes <= 4000
    assert cache.get(((2, 2),)) is not other


def test_attention_covers_the_padding_too():
    built = tables.build(Tiling(2, 4), ((2, 10),), Room(128, 3, 5), DEVICE)
    assert built.frame_bounds.tolist() == [0, 20, 128, 128]
    assert built.window_bounds.tolist() == [0, 16, 20, 84, 128, 128]


def test_switched_off_stock_runs_and_still_keeps_frames_apart(monkeypatch):
    monkeypatch.setenv(_switches.TOWER.variable, "0")
    source, tower = build("qwen2.5-vl")
    serve(tower)
    assert error(source, tower, [[3, 4, 6]]) < 2 * ERROR
    assert (report()["reason"], report()["calls"]) == ("SGLANG_MM_RESIDENT_TOWER=0", 0)
    assert "stock_reasons" not in report()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tower: setattr(tower, "window_size", 224), "windows"),
        (lambda tower: setattr(tower.blocks[0].attn, "qkv_backend_name", "aiter"), "aiter"),
        (lambda _: get_context().override("test", rl_on_policy_target="fsdp"), "deterministic"),
    ],
)
def test_what_we_cannot_run_is_left_to_stock_with_a_reason(change, reason):
    source, tower = build("qwen2.5-vl")
    change(tower)
    serve(tower)
    assert error(source, tower, [[1, 4, 6]]) < 2 * ERROR
    assert reason in report()["reason"]
    assert (report()["calls"], report()["stock_reasons"]) == (0, {"unprepared": 1})


@pytest.fixture
def without_flash(monkeypatch):
    """A tower as on a card without FlashAttention, with our attention asked for."""
    monkeypatch.setenv(_switches.ATTENTION.variable, "1")
    source, tower = build("qwen3-vl")
    for block in tower.blocks:
        block.attn.qkv_backend_name, block.attn.qkv_backend = "triton_attn", None
    return source, tower


def test_our_attention_gives_graphs_to_a_tower_without_flash(without_flash, monkeypatch):
    source, tower = without_flash
    monkeypatch.setattr(rules, "why_no_graphs", WHY_NO_GRAPHS)
    monkeypatch.setattr(rules, "why_no_graphs_on_this_server", lambda _: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**40, 2**40))
    serve(tower)
    monkeypatch.setattr(kernels._frame_attention, "uses_triton", lambda _: True)
    assert error(source, tower, [[1, 10, 16], [2, 2, 4]]) < ERROR
    assert report()["graph_replays"] == 1
    monkeypatch.setenv(_switches.ATTENTION.variable, "0")
    assert "fa3" in WHY_NO_GRAPHS(STATE[Towers][tower].forward)


def test_a_wrong_frame_attention_stops_the_launch(without_flash, monkeypatch):
    op = kernels._frame_attention.frame_attention
    as_one_frame = lambda qkv, bounds: op(qkv, bounds[[0, -1]])  # noqa: E731
    monkeypatch.setattr(kernels._frame_attention, "frame_attention", as_one_frame)
    with pytest.raises(LaunchError, match=r"disagrees.*SGLANG_MM_RESIDENT_ATTENTION=0"):
        serve(without_flash[1])


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("vision_rotary", lambda op: lambda qkv, table: op(qkv, table.flip(1))),
        ("linear_activation", lambda op: lambda x, w, bias, gated: op(x, w, -bias, gated)),
        ("add_norm", lambda op: lambda *tensors: op(*tensors[:4], 0.0, tensors[5])),
        ("add_norm", lambda op: lambda *tensors: op(*tensors[:5])),
        ("add_blend", lambda op: lambda x, table, *rest: op(x, -table, *rest)),
        ("window_attention", lambda op: lambda qkv, table, *rest: op(qkv, table.flip(1), *rest)),
    ],
)
def test_a_wrong_kernel_stops_the_launch(name, wrong, monkeypatch):
    module = getattr(kernels, f"_{name}")
    monkeypatch.setattr(module, name, wrong(getattr(module, name)))
    with pytest.raises(LaunchError, match=r"disagrees.*SGLANG_MM_RESIDENT_TOWER=0"):
        serve(build("qwen3-vl" if name == "add_blend" else "qwen2.5-vl")[1])


def test_a_subclass_with_other_layers_is_left_to_stock():
    _, tower = build("glm-ocr" if compat.IS_1 else "qwen2-vl")
    own = {} if compat.IS_1 else {"forward": lambda *_: None}
    tower.__class__ = type("Later", (type(tower),), own)
    serve(tower)
    assert report()["reason"].startswith("Later has")


def test_released_graphs_free_their_buffers_and_come_back():
    source, tower = build("qwen3-vl")
    serve(tower)
    ours = STATE[Towers][tower]
    buffers = [weakref.ref(graph.patches) for graph in ours.graphs._graphs.values()]
    ours.release()
    assert buffers and all(buffer() is None for buffer in buffers)
    assert error(source, tower, [[1, 4, 6]]) < ERROR and report()["graph_replays"] == 1


def test_a_graph_that_replays_nothing_stops_the_launch(monkeypatch):
    monkeypatch.setattr(graphs.Graphs, "_encode", lambda *args: [x.zero_() for x in args[-1]])
    with pytest.raises(LaunchError, match="graph"):
        serve(build("qwen3-vl")[1])
