"""The fused forward in SGLang's own attention layers, judged by their own forward."""

import functools
import logging
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.model_executor.cuda_graph_buffer_registry import build_prefill_registry
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner_utils.forward_batch import set_forward_batch
from sglang.srt.model_executor.runner_utils.prefill_graph import prefill_graph_scope
from sglang.srt.runtime_context import get_exec, get_observability, get_parallel

from sglang_mm_resident._srt.rotary import rules
from sglang_mm_resident._switches import FUSE_KV, FUSE_NORM
from sglang_mm_resident.kernels._launcher import PerLayout
from sglang_mm_resident.kernels._mrope.spec import Tensors
from tests.srt.attention_rig import (  # noqa: F401
    FAMILIES,
    HIDDEN,
    Rig,
    assert_same_results,
    fresh_worker,
    hooked,
    reported,
)


@pytest.mark.parametrize("kv", [False, True], ids=["no kv", "default"])
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_and_kv_contents_equal_stocks(family, kv, device, monkeypatch):
    stock = Rig(family, device).on_stock()
    if not kv:
        monkeypatch.setenv(FUSE_KV.variable, "0")
    ours = Rig(family, device).prepared()
    norm = hasattr(ours.layer, "q_norm")
    assert_same_results(ours, stock)
    expected = {"fused_norm": norm, "fused_norm_calls": 2 * norm, "kernel_calls": 2}
    expected |= {"fused_kv": kv, "fused_kv_calls": 2 * kv}
    assert expected.items() <= reported().items()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_kv_contents_equal_the_backends_own_write(dtype, device, monkeypatch):
    monkeypatch.setenv(FUSE_KV.variable, "0")
    unfused = Rig("qwen3", device, dtype).prepared()
    monkeypatch.delenv(FUSE_KV.variable)
    fused = Rig("qwen3", device, dtype).prepared()
    assert torch.equal(fused.prefill_and_decode(), unfused.prefill_and_decode())
    assert torch.equal(fused.kv(), unfused.kv())
    assert reported()["fused_kv_calls"] == 2


def test_start_up_warms_every_launch_and_leaves_no_trace(device, monkeypatch):
    """Triton compiles once for each set of dtypes, alignments and constants."""
    launched, run = [], PerLayout.__call__

    def recording(runner, *given):
        tensors = Tensors(*given)
        layout = [t is not None and (t.dtype, t.data_ptr() % 16) for t in tensors]
        buffer = tensors.key_buffer is not None and tensors.key_buffer.data_ptr()
        launched.append((*layout, tensors.q.stride(0), tensors.k.stride(0), buffer))
        run(runner, *given)

    monkeypatch.setattr(PerLayout, "__call__", recording)
    rig = Rig("qwen3", device, torch.bfloat16)
    random_state = torch.get_rng_state()
    rig.prepared(check=True)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not rig.kv().any()
    assert reported()["kernel_calls"] == 0
    warmed = set(launched)
    launched.clear()
    rig.prefill_and_decode()
    with rig.serving():
        verifying(rig, rig.inputs(ForwardMode.EXTEND))
    assert len(launched) == 3
    assert set(launched) <= warmed


def test_later_changes_to_projections_and_weights_take_effect(device):
    """LoRA wraps the projections, and weight updates and offloading replace parameters."""

    class Adapted(torch.nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base

        def forward(self, x):
            return self.base(x)[0] / 2, None

    rigs = Rig("qwen3", device).prepared(), Rig("qwen3", device).on_stock()
    for layer in (rig.layer for rig in rigs):
        layer.qkv_proj, layer.o_proj = Adapted(layer.qkv_proj), Adapted(layer.o_proj)
        layer.k_norm.weight = torch.nn.Parameter(layer.k_norm.weight.flip(0))
    assert_same_results(*rigs)


def test_a_rank_with_no_token_skips_the_layer(device):
    rig = Rig("qwen3-moe", device).prepared()
    empty = torch.empty(0, HIDDEN, device=device)
    assert rig.layer(empty.new_empty(3, 0).long(), empty, None) is empty


def test_preparing_twice_keeps_the_fusion(device):
    Rig("qwen3", device).prepared().prepared().prefill_and_decode()
    assert reported()["fused_norm_calls"] == 2


@pytest.mark.parametrize("full", [False, True], ids=["breakable", "full"])
def test_a_prefill_graphs_padding_rows_are_not_written(full, device):
    """The slots come from SGLang's own graph buffers, after a longer step has filled them."""
    stock, ours = Rig("qwen3", device).on_stock(), Rig("qwen3", device).prepared()
    with stock.serving():
        expected = stock.layer(**stock.inputs(ForwardMode.EXTEND))
    positions, hidden, batch = ours.inputs(ForwardMode.EXTEND).values()
    buffers = build_prefill_registry(
        device=device, max_bs=2, max_num_token=8, cache_loc_dtype=torch.int64, share_pool=False
    )
    for slots in (torch.arange(1, 9, device=device), batch.out_cache_loc):
        sizes = dict(raw_bs=2, padded_bs=2, raw_num_tokens=len(slots), padded_num_tokens=8)
        buffers.fill_from(SimpleNamespace(out_cache_loc=slots), **sizes)
    batch.out_cache_loc = buffers.get_slot("out_cache_loc").slice_for(2, 8)
    batch.global_num_token_non_padded_cpu = 5
    pad = torch.nn.functional.pad
    scope = prefill_graph_scope(full_graph=full, raw_num_tokens=5)
    with ours.serving(), set_forward_batch(batch), scope:
        got = ours.layer(pad(positions, (0, 3)), pad(hidden, (0, 0, 0, 3), value=torch.nan), batch)
    torch.testing.assert_close((got[:5], ours.kv()), (expected, stock.kv()), rtol=0, atol=5e-6)
    assert reported()["fused_kv_calls"] == 1


def test_pages_of_several_slots(device):
    pages = {"size": 12, "page_size": 4}
    stock = Rig("qwen3", device, **pages).on_stock()
    assert_same_results(Rig("qwen3", device, **pages).prepared(), stock)
    assert reported()["fused_kv_calls"] == 2


def test_an_fp8_checkpoint_without_kv_scales_keeps_the_write(device):
    stock, ours = Rig("qwen2", device).on_stock(), Rig("qwen2", device)
    for attention in (stock.layer.attn, ours.layer.attn):
        method = Fp8Config(is_checkpoint_fp8_serialized=True).get_quant_method(attention, "attn")
        method.create_weights(attention)
        method.process_weights_after_loading(attention)
    assert_same_results(ours.prepared(), stock)
    assert reported()["fused_kv_calls"] == 2


def verifying(rig, inputs):
    inputs["forward_batch"].forward_mode = ForwardMode.TARGET_VERIFY
    return rig.layer(**inputs)


def on_another_pool(rig, inputs):
    rig.token_to_kv_pool = Rig("qwen3", torch.device(rig.device)).token_to_kv_pool
    rig.backend.__init__(rig)
    return rig.layer(**inputs)


@pytest.mark.parametrize("step", [verifying, on_another_pool])
def test_some_steps_leave_the_write_to_the_backend(step, device):
    rigs, results = (Rig("qwen3", device).on_stock(), Rig("qwen3", device).prepared()), []
    for rig in rigs:
        with rig.serving():
            results.append((step(rig, rig.inputs(ForwardMode.EXTEND)), rig.kv()))
    torch.testing.assert_close(*results, rtol=0, atol=5e-6)
    assert (reported()["fused_norm_calls"], reported()["fused_kv_calls"]) == (1, 0)


def setting(path, value):
    def arrange(rig, monkeypatch, _):
        *parents, name = path.split(".")
        monkeypatch.setattr(functools.reduce(getattr, parents, rig), name, value, raising=False)

    return arrange


def flag(group, **fields):
    return lambda rig, _, request: enter(request, group().override(**fields))


def enter(request, context):
    context.__enter__()
    request.addfinalizer(lambda: context.__exit__(None, None, None))


def subclassed(rig, *_):
    rig.layer.__class__ = type("Custom", (type(rig.layer),), {})


def hooked_by_another(rig, monkeypatch, _):
    forward = type(rig.layer).forward
    wrapper = functools.wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs))
    monkeypatch.setattr(type(rig.layer), "forward", wrapper)


def unknown_version(rig, monkeypatch, _):
    monkeypatch.setattr(rules, "SUPPORTED_SGLANG", ())


def pool(**options):
    def arrange(rig, *_):
        rig.token_to_kv_pool = Rig("qwen3", torch.device(rig.device), **options).token_to_kv_pool

    return arrange


NO_FUSION = {
    "Custom has no fused path": subclassed,
    "has hooked Qwen3Attention.forward": hooked_by_another,
    "not a supported version": unknown_version,
    "--enable-fused-qk-norm-rope": setting("layer.use_table_qk_norm_rope", True),
    "SGLANG_USE_AITER": setting("layer.use_fused_qk_norm_mrope", True),
    "--no-enable-fused": flag(lambda: get_exec().kernel, enable_fused_qk_norm_rope=False),
    "deterministic": flag(lambda: get_exec().deterministic, enable_deterministic_inference=True),
    "two-batch-overlap": flag(lambda: get_exec().overlap, enable_two_batch_overlap=True),
    "--debug-tensor-dump": flag(get_observability, debug_tensor_dump_output_folder="dumps"),
    "not a plain RMSNorm": setting("layer.k_norm.variance_epsilon", 1.0),
}
NO_KV_WRITE = {
    "NHD layout": pool(kv_cache_layout="hnd"),
    "not stored as torch.float32": setting("token_to_kv_pool.dtype", torch.float8_e4m3fn),
    "KV scales": setting("layer.attn.v_scale", 2.0),
    "backend trtllm_mha": setting("decode_attention_backend_str", "trtllm_mha"),
    "context parallelism": flag(get_parallel, dcp_enabled=True),
}


@pytest.mark.parametrize("reason", NO_FUSION | NO_KV_WRITE)
def test_a_refusal_is_logged_and_reported(reason, device, monkeypatch, request, caplog):
    caplog.set_level(logging.INFO)
    rig, norm = Rig("qwen3", device), reason in NO_KV_WRITE
    (NO_FUSION | NO_KV_WRITE)[reason](rig, monkeypatch, request)
    rig.prepared()
    assert (reported()["fused_norm"], reported()["fused_kv"]) == (norm, False)
    assert ("forward" in vars(rig.layer)) == norm
    assert reason in reported()["fused_kv_reason" if norm else "fused_norm_reason"]
    assert reason in caplog.text


def test_a_draft_fuses_only_the_norm(device):
    rig = Rig("qwen3", device)
    rig.is_draft_worker = True
    rig.prepared()
    assert (reported()["draft"]["fused_norm"], reported()["draft"]["fused_kv"]) == (True, False)


def test_with_the_norm_fusion_off_our_kernel_still_rotates(device, monkeypatch):
    monkeypatch.setenv(FUSE_NORM.variable, "0")
    stock = Rig("qwen3", device).on_stock()
    assert_same_results(Rig("qwen3", device).prepared(), stock)
    assert (reported()["kernel_calls"], reported()["fused_norm_calls"]) == (2, 0)
    assert FUSE_NORM.variable in reported()["fused_kv_reason"]
