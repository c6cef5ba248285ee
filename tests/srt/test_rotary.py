"""The rotary hooks, called directly on SGLang's modules and judged by SGLang's own code."""

import gc
import inspect
import logging
import weakref

import pytest
import torch
from sglang.srt.layers.rotary_embedding import get_rope, mrope
from sglang.srt.runtime_context import get_exec

from sglang_mm_resident import _switches
from sglang_mm_resident._errors import LaunchError
from sglang_mm_resident._srt import rotary, seams, status
from sglang_mm_resident._srt.fixes import compiled_rope_table
from sglang_mm_resident.kernels._launcher import PerLayout
from sglang_mm_resident.kernels._mrope.spec import Tensors
from tests.srt.attention_rig import HEAD, K_HEADS, Q_HEADS, Rig, fresh_worker, hooked, reported  # noqa: F401

TOKENS = 3
CLOSE = dict(rtol=0, atol=2e-6)
LAYOUTS = {
    "qwen2.5-vl": dict(mrope_section=[8, 12, 12]),
    "qwen3-vl": dict(mrope_section=[12, 10, 10], mrope_interleaved=True),
    "glm-4.1v": dict(mrope_section=[4, 6, 6], rotary_dim=32, is_neox_style=False),
    "glm map": dict(mrope_section=[4, 14, 14], mrope_interleaved=True, mrope_interleaved_glm=True),
    "yarn": dict(mrope_section=[8, 12, 12], scaling_factor=4.0),
    "ernie": dict(mrope_section=[11, 11, 10], is_neox_style=False),
}


def module(name, device):
    kinds = {"yarn": mrope.YaRNScalingMRotaryEmbedding, "ernie": mrope.Ernie4_5_VLRotaryEmbedding}
    options = dict(head_size=HEAD, rotary_dim=HEAD, max_position_embeddings=64, base=100)
    options |= dict(is_neox_style=True, dtype=torch.float32) | LAYOUTS[name]
    rope = kinds.get(name, mrope.MRotaryEmbedding)(**options).to(device)
    rope._apply_rotary_emb_wrapped = mrope.apply_rotary_emb  # ERNIE's would start a compiler
    rig = Rig("qwen2", device)
    rig.layer.rotary_emb = rope
    return rig.prepared().layer.rotary_emb


def inputs(device, axes=(3,), tokens=TOKENS):
    """Positions, and q and k as views of one projection."""
    random = torch.Generator().manual_seed(0)
    qkv = torch.randn(tokens, (Q_HEADS + 2 * K_HEADS) * HEAD, generator=random).to(device)
    q, k, _ = qkv.split([Q_HEADS * HEAD, K_HEADS * HEAD, K_HEADS * HEAD], dim=1)
    return torch.randint(64, (*axes, tokens), generator=random).to(device), q, k


def stock(rope, positions, q, k):
    # Only stock's Triton kernel knows GLM's axis map.
    glm = rope.mrope_interleaved_glm and positions.ndim == 2
    method = type(rope).forward_triton if glm else type(rope).forward_native
    return inspect.unwrap(method)(rope, positions, q.clone(), k.clone())


def test_every_seam_takes_hold():
    assert rotary.seams()
    assert seams.faults(rotary.seams()) == []


@pytest.mark.parametrize("axes", [(3,), ()], ids=["3-D positions", "1-D positions"])
@pytest.mark.parametrize("route", ["__call__", "forward_cuda", "forward_native"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_each_route_rotates_with_our_kernel(name, route, axes, device):
    rope, given = module(name, device), inputs(device, axes)
    expected = stock(rope, *given)
    torch.testing.assert_close(getattr(rope, route)(*given), expected, **CLOSE)
    assert (reported()["kernel_calls"], reported()["stock_calls"]) == (1, 0)


def test_ascends_route_rotates_with_our_kernel(device):
    rope, given = module("qwen2.5-vl", device), inputs(device)
    expected = stock(rope, *given)
    torch.testing.assert_close(rope.forward_npu(*given), expected, **CLOSE)
    assert (reported()["kernel_calls"], reported()["stock_calls"]) == (1, 0)


def test_cudas_route_casts_the_cache_as_stock_does(device):
    rope, (positions, q, k) = module("qwen2.5-vl", device), inputs(device)
    rope.forward_triton(positions, q.bfloat16(), k.bfloat16())
    assert rope.cos_sin_cache.dtype == (torch.float32 if torch.version.hip else torch.bfloat16)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_start_up_casts_the_cache_only_for_a_fused_layer(family, device, monkeypatch):
    monkeypatch.setenv(_switches.FUSE_KV.variable, "0")
    rig = Rig(family, device, torch.bfloat16)
    rope = rig.layer.rotary_emb.float()
    rope._forward_method = rope.forward_cuda
    cache = rope.cos_sin_cache
    rig.prepared()
    assert (rope.cos_sin_cache is cache) == (family == "qwen2" or torch.version.hip is not None)


def test_the_table_that_compiled_graphs_read_outlives_stocks_cast(device):
    rig = Rig("qwen2", device, torch.bfloat16)
    rope = rig.layer.rotary_emb.float()
    with get_exec().graph.override(enable_torch_compile=True):
        compiled_rope_table.prepare(rig)
        rig.prepared()
    assert "--enable-torch-compile" in reported()["reason"]
    captured = weakref.ref(rope.cos_sin_cache)
    rope._match_cos_sin_cache_dtype(rig.inputs()["hidden_states"])
    gc.collect()
    assert captured() is not None


def test_torch_compile_traces_stocks_rotation_once(device):
    rope, graphs = Rig("qwen3", device).prepared().layer.rotary_emb, []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    rope.enter_torch_compile(num_tokens=TOKENS)
    compiled = torch.compile(lambda *given: rope(*given), backend=backend, fullgraph=True)
    for _ in range(2):
        given = inputs(device)
        expected = stock(rope, *given)
        torch.testing.assert_close(compiled(*given), expected, **CLOSE)
        status.counts["rotary.kernel_calls"] += 1  # as an eager step between two would
    assert len(graphs) == 1
    assert "apply_mrope" not in graphs[0].code


@pytest.mark.parametrize("tokens", [0, TOKENS])
def test_heads_may_have_their_own_dimension(tokens, device):
    rope, (positions, q, k) = module("qwen3-vl", device), inputs(device, tokens=tokens)
    q, k = q.unflatten(1, (-1, HEAD)), k.unflatten(1, (-1, HEAD))
    expected = stock(rope, positions, q, k) if tokens else (q, k)
    torch.testing.assert_close(rope.forward_native(positions, q, k), expected, **CLOSE)
    assert (reported()["kernel_calls"], reported()["stock_calls"]) == (1, 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda q, k: (k, k), "not a plain q and k"),
        (lambda q, k: (q.unflatten(1, (-1, HEAD))[:, ::2], k.unflatten(1, (-1, HEAD))), "in place"),
        (lambda q, k: (q[:, :HEAD], k), "not checked at start-up"),
    ],
)
def test_an_odd_call_goes_to_stock_with_one_warning(change, cause, device, caplog):
    rope, (positions, q, k) = Rig("qwen2", device).prepared().layer.rotary_emb, inputs(device)
    q, k = change(q, k)
    for _ in range(2):
        expected = stock(rope, positions, q, k)
        torch.testing.assert_close(rope.forward_native(positions, q, k), expected, rtol=0, atol=0)
    assert (reported()["kernel_calls"], reported()["stock_calls"]) == (0, 2)
    assert caplog.text.count(cause) == 1


def test_stock_still_rejects_its_kv_argument(device):
    with pytest.raises(AssertionError, match="save kv cache is not supported"):
        module("qwen3-vl", device).forward_native(*inputs(device), fused_set_kv_buffer_arg=object())


def lines(caplog):
    return [r.getMessage() for r in caplog.records if r.name.startswith("sglang_mm_resident")]


def test_a_model_without_mrope_is_left_alone_and_unmentioned(device, caplog):
    caplog.set_level(logging.INFO)
    rig = Rig("qwen3", device).on_stock()
    rig.prefill_and_decode()
    assert "forward" not in vars(rig.layer)
    assert not any(reported()[name] for name in ("enabled", "kernel_calls", "stock_calls"))
    assert lines(caplog) == []


def switch_off(rig, monkeypatch):
    monkeypatch.setenv(_switches.ROTARY.variable, "0")
    assert rotary.seams() == []


def own_rotary(rig, _):
    rig.layer.rotary_emb = get_rope(HEAD, HEAD, 64, 100)


def on_policy(rig, _):
    rig.layer.rotary_emb._force_native = True


def vendor_kernel(rig, _):
    rope = rig.layer.rotary_emb
    rope._forward_method = inspect.unwrap(type(rope).forward_native).__get__(rope)


def on_ascend(rig, _):
    rig.device = "npu"


@pytest.mark.parametrize(
    ("arrange", "reason"),
    [
        (switch_off, "SGLANG_MM_RESIDENT_ROTARY is off"),
        (own_rotary, "no attention layer"),
        (on_policy, "--rl-on-policy-target"),
        (vendor_kernel, "SGLang has its own kernel"),
        (on_ascend, "Qwen3Attention has its own fused kernel on npu"),
    ],
)
def test_a_bypass_is_logged_once_and_reported(arrange, reason, device, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    rig = Rig("qwen3", device)
    arrange(rig, monkeypatch)
    rig.prepared()
    assert not any(reported()[name] for name in ("enabled", "fused_norm", "fused_kv"))
    assert reason in reported()["reason"]
    (line,) = lines(caplog)
    assert reason in line


def test_a_draft_without_mrope_leaves_its_targets_module_and_report_alone(device):
    target, draft = Rig("qwen2", device).prepared(), Rig("qwen2", device)
    draft.layer.rotary_emb, draft.is_draft_worker = target.layer.rotary_emb, True
    draft.on_stock()
    target.prefill_and_decode()
    assert (reported()["enabled"], reported()["draft"]["enabled"]) == (True, False)
    assert reported()["kernel_calls"] == 2


def one_axis(t):
    return t._replace(positions=t.positions[0])


def crash(t):
    raise RuntimeError("no kernel image")


def no_k_norm(t):
    return t if t.k_norm_weight is None else t._replace(k_norm_weight=t.q_norm_weight)


def writes_row_0(t):
    return t if t.slots is None else t._replace(slots=t.slots.clamp(min=1))


@pytest.mark.parametrize(
    ("fault", "switch"),
    [
        (one_axis, _switches.ROTARY),
        (crash, _switches.ROTARY),
        (no_k_norm, _switches.FUSE_NORM),
        (writes_row_0, _switches.FUSE_KV),
    ],
)
def test_a_faulty_kernel_stops_the_launch_and_names_its_switch(fault, switch, device, monkeypatch):
    run = PerLayout.__call__
    monkeypatch.setattr(PerLayout, "__call__", lambda self, *t: run(self, *fault(Tensors(*t))))
    with pytest.raises(LaunchError, match=f"Set {switch.variable}=0"):
        Rig("qwen3", device, torch.bfloat16).prepared(check=True)
