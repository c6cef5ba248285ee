"""Our kernel inside SGLang's own Triton MoE runner, between its real products."""

import inspect
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context, get_parallel

from bench.kernels.moe import sort_by_expert
from sglang_mm_resident import _switches
from sglang_mm_resident._srt import moe, seams, status
from sglang_mm_resident._srt.moe.calls import Checked
from sglang_mm_resident._srt.state import STATE
from tests.kernels import aot
from tests.kernels import silu_formula as f

EXPERTS, HIDDEN, WIDTH, TOP_K = 4, 128, 384, 2
TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}


@pytest.fixture(autouse=True)
def hooked(monkeypatch, device):
    monkeypatch.delenv(_switches.MOE.variable, raising=False)
    for name in ("_fused_moe_kernel_sequence", "invoke_fused_moe_kernel"):
        monkeypatch.setattr(fused_moe, name, inspect.unwrap(getattr(fused_moe, name)))
    monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())
    monkeypatch.setattr(status, "counts", defaultdict(int))
    monkeypatch.setattr(status, "facts", {})
    monkeypatch.setattr(STATE, "_parts", {})
    if device.type == "cpu":  # SGLang sorts only on a GPU
        monkeypatch.setattr(fused_moe, "moe_align_block_size", sort_by_expert)
        monkeypatch.setattr(fused_moe, "_moe_support_tma", lambda: True)
    seams.install(moe.seams())
    alone = dict(moe_ep_size=1, moe_ep_rank=0, moe_tp_size=1, moe_tp_rank=0, tp_group=None)
    with get_context().override_server_args(), get_parallel().override(**alone):
        yield


def prepared(device, block=(128, 128), width=WIDTH, **options):
    config = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=block and list(block))
    shape = dict(num_experts=EXPERTS, hidden_size=HIDDEN, intermediate_size=width, top_k=TOP_K)
    layer = FusedMoE(
        **shape, layer_id=0, params_dtype=torch.bfloat16, quant_config=config, **options
    ).to(device)
    torch.manual_seed(0)
    for name, weight in layer.named_parameters():
        drawn = torch.randn(weight.shape)
        weight.data.copy_(0.1 + drawn.abs() / 20 if "scale" in name else drawn)
    moe.prepare(SimpleNamespace(model=layer, dtype=torch.bfloat16, is_draft_worker=False))
    return layer


def inputs(tokens, device, seed=0, remote=False):
    torch.manual_seed(seed)
    weights, ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
    ids = ids.masked_fill(ids == 1, -1) if remote else ids
    return (
        torch.randn(tokens, HIDDEN).bfloat16().to(device),
        weights.to(device),
        ids.int().to(device),
    )


def experts(monkeypatch, layer, x, weights, ids, by_expert=False, remote=False):
    """SGLang's tuning files choose sorted rows for some shapes, and so does this."""
    chosen = (TILES, (TILES | {"USE_TMA": by_expert}, None))
    monkeypatch.setattr(fused_moe, "try_get_optimal_moe_config", lambda *_, **__: chosen)
    return fused_moe.fused_experts_impl(
        x.clone(),
        layer.w13_weight,
        layer.w2_weight,
        weights,
        ids,
        inplace=True,
        use_fp8_w8a8=True,
        w1_scale=layer.w13_weight_scale_inv,
        w2_scale=layer.w2_weight_scale_inv,
        block_shape=[128, 128],
        filter_expert=remote,
    )


def in_float64(layer, x, weights, ids):
    def dequantised(codes, scales):
        return codes.double() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)

    w1 = dequantised(layer.w13_weight.cpu(), layer.w13_weight_scale_inv.cpu())
    w2 = dequantised(layer.w2_weight.cpu(), layer.w2_weight_scale_inv.cpu())
    x, weights, ids = x.cpu().double(), weights.cpu() * (ids.cpu() >= 0), ids.cpu().long()
    between = f.activation(torch.einsum("tknh,th->tkn", w1[ids], x))
    return torch.einsum("tkhn,tkn,tk->th", w2[ids], between, weights.double())


@pytest.mark.parametrize("remote", [False, True], ids=["all local", "expert parallel"])
@pytest.mark.parametrize("by_expert", [False, True], ids=["unsorted", "sorted"])
def test_a_layer_is_as_close_to_float64_as_stock(monkeypatch, device, by_expert, remote):
    layer = prepared(device)
    given = inputs(512 if device.type == "cuda" else 19, device, remote=remote)
    ours = experts(monkeypatch, layer, *given, by_expert, remote)
    assert status.facts == {"moe.enabled": True} and seams.faults(moe.seams()) == []
    assert status.counts == {"moe.kernel_calls": 1, "moe.stock_calls": 0, "moe.late_checks": 0}

    monkeypatch.setattr(STATE, "_parts", {})
    stocks = experts(monkeypatch, layer, *given, by_expert, remote)
    right = in_float64(layer, *given)
    our_error, stock_error = ((out.cpu() - right).norm() / right.norm() for out in (ours, stocks))
    # Three mantissa bits in both products' inputs. The two differ in the rounding of a few codes.
    assert our_error <= 1.02 * stock_error <= 0.06
    assert (ours - stocks).norm() < stock_error / 2 * stocks.norm()


def test_one_launch_comes_between_the_products(monkeypatch, device):
    layer, given = prepared(device), inputs(3, device)
    launches = aot.capture(lambda: experts(monkeypatch, layer, *given))
    names = " ".join(launch.kernel.fn.__name__ for launch in launches)
    assert "fused_moe_kernel routed_silu_fp8_kernel fused_moe_kernel" in names


@pytest.mark.gpu
@pytest.mark.parametrize("by_expert", [False, True], ids=["unsorted", "sorted"])
def test_a_graph_follows_new_routing(monkeypatch, device, by_expert):
    layer, static = prepared(device), inputs(32, device)
    experts(monkeypatch, layer, *static, by_expert)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = experts(monkeypatch, layer, *static, by_expert)
    for seed in range(1, 20):
        for tensor, new in zip(static, inputs(32, device, seed), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert torch.equal(replayed, experts(monkeypatch, layer, *static, by_expert))
    assert status.counts["moe.stock_calls"] == 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"block": None}, "not quantised in blocks"),
        ({"activation": "gelu"}, "activation"),
        ({"gemm1_clamp_limit": 7.0}, "activation"),
        ({"block": (128, 96)}, "group size"),
    ],
)
def test_other_experts_stay_with_stock_and_say_why(device, options, reason):
    prepared(device, **options)
    assert not status.facts["moe.enabled"] and reason in status.facts["moe.reason"]
    assert not STATE.of(Checked).on
