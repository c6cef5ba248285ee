"""`apply_mrope` and its twin against a float64 formula, with guards around every buffer."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_mm_resident.kernels import apply_mrope
from sglang_mm_resident.kernels._mrope.op import apply_mrope_twin
from tests.kernels.guards import fenced
from tests.kernels.mrope_cases import (
    CACHE_ROWS,
    CASES,
    SLOTS,
    Case,
    kernel_and_twin,
    make_call,
    run_and_judge,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SMALL = CASES["qwen3.5"]
FUSED = {"norm": True, "kv_write": True}


@kernel_and_twin
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(BF16, BF16), (BF16, FP32), (FP16, FP16), (FP32, FP32)], ids=str
)
def test_every_layout_is_rounded_once(rotate, name, dtype, cache_dtype, device):
    call, guards = make_call(CASES[name], device, dtype, tokens=2, cache_dtype=cache_dtype)
    run_and_judge(rotate, CASES[name], call)
    guards.check()


@kernel_and_twin
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("dtype", "norm", "kv_write"),
    [(BF16, True, False), (BF16, False, True), (FP16, True, True), (FP32, True, True)],
    ids=["norm", "kv", "both-fp16", "both-fp32"],
)
def test_every_fused_path(rotate, name, dtype, norm, kv_write, device):
    call, guards = make_call(CASES[name], device, dtype, tokens=2, norm=norm, kv_write=kv_write)
    run_and_judge(rotate, CASES[name], call)
    guards.check()


@settings(max_examples=40)
@given(
    heads=st.tuples(st.integers(1, 19), st.integers(1, 9)),
    sections=st.tuples(st.integers(1, 40), st.integers(0, 40), st.integers(0, 40)),
    unrotated=st.sampled_from([0, 0, 1, 8, 40]),
    flags=st.tuples(*[st.booleans()] * 4),
    dtype=st.sampled_from([BF16, FP16, FP32]),
)
def test_any_geometry(heads, sections, unrotated, flags, dtype, device):
    interleaved, neox, norm, kv_write = flags
    case = Case(*heads, 2 * sum(sections) + unrotated, sections, interleaved, neox)
    for rotate in (apply_mrope, apply_mrope_twin):
        call, guards = make_call(case, device, dtype, tokens=2, norm=norm, kv_write=kv_write)
        run_and_judge(rotate, case, call)
        guards.check()


@kernel_and_twin
def test_lanes_past_the_rotary_size_keep_their_bits(rotate, device):
    call, _ = make_call(SMALL, device, BF16)
    rests = [call[name].unflatten(1, (-1, 256))[..., 64:] for name in "qk"]
    for rest in rests:
        rest[..., 0] = torch.nan
    before = [rest.view(torch.int16).clone() for rest in rests]
    rotate(**call)
    for rest, bits in zip(rests, before, strict=True):
        assert torch.equal(rest.view(torch.int16), bits)
    assert call["q"][:, :64].isfinite().all()


@kernel_and_twin
@pytest.mark.parametrize(
    "arrange",
    [
        lambda p: p[1],
        lambda p: p[:, 0],
        lambda p: p[1].expand(3, -1),
        lambda p: torch.cat([p, p.flip(0)], dim=1)[:, 1:4],
        lambda p: p.T,
        lambda p: p.int(),
    ],
    ids=["1-d", "1-d-strided", "expanded", "in-a-wider-buffer", "transposed", "int32"],
)
def test_positions_in_any_arrangement(rotate, arrange, device):
    call, _ = make_call(SMALL, device, BF16)
    run_and_judge(rotate, SMALL, call | {"positions": arrange(call["positions"])})


@kernel_and_twin
@pytest.mark.parametrize("name", ["qwen3.5", "head-192", "head-80", "unaligned"])
def test_nothing_is_read_outside_any_buffer(rotate, name, device):
    call, _ = make_call(CASES[name], device, BF16, **FUSED)
    last = CACHE_ROWS - 1
    call["positions"] = torch.tensor([[last, -1, 2**32], [last, last + 1, 0], [last, -(2**40), 5]])
    call = {key: fenced(x, device) if torch.is_tensor(x) else x for key, x in call.items()}
    run_and_judge(rotate, CASES[name], call)


@kernel_and_twin
@pytest.mark.parametrize(
    "slots",
    [torch.tensor([0, SLOTS, -1, SLOTS - 1, 0, 1], dtype=torch.int32), 2**32 + torch.arange(6)],
    ids=["padding-and-edges", "past-32-bits"],
)
def test_only_real_slots_are_written(rotate, slots, device):
    call, guards = make_call(SMALL, device, BF16, tokens=6, kv_write=True)
    strided = guards(slots.repeat_interleave(2))[::2]
    run_and_judge(rotate, SMALL, call | {"slots": strided})
    guards.check()


@kernel_and_twin
@pytest.mark.parametrize("apart", ["storage", "offset", "stride"])
def test_k_need_not_follow_q(rotate, apart, device):
    """Each case is a fused qkv's k in all but one respect."""
    call, _ = make_call(SMALL, device, BF16)
    (tokens, q_width), k_width = call["q"].shape, call["k"].shape[1]
    row = q_width + 4 * k_width
    ours, other = (torch.randn(tokens, row, device=device).to(BF16) for _ in range(2))
    call["q"] = ours[:, :q_width]
    call["k"] = {
        "storage": other[:, q_width : q_width + k_width],
        "offset": ours[:, -k_width:],
        "stride": ours.as_strided((tokens, k_width), (row + k_width, 1), q_width),
    }[apart]
    run_and_judge(rotate, SMALL, call)


@kernel_and_twin
def test_v_may_have_its_own_width_and_buffers_their_own_strides(rotate, device):
    call, guards = make_call(SMALL, device, BF16, kv_write=True)
    call["v"] = call["v"][:, :200]
    call["value_buffer"] = call["value_buffer"].flatten(1)[:, 8:208]
    call["cos_sin_cache"] = call["cos_sin_cache"].repeat(1, 2)[:, :64]
    run_and_judge(rotate, SMALL, call)
    guards.check()


@kernel_and_twin
def test_offsets_past_2_to_the_31(rotate, device):
    call, _ = make_call(SMALL, device, BF16, **FUSED)
    # Never filled, so on a CPU it takes only the few pages that are used.
    memory = torch.empty(2**31 + 2**20, dtype=BF16, device=device)
    strides = dict.fromkeys(["q", "k", "v"], 2**30)
    strides |= {"key_buffer": 2**28, "value_buffer": 2**28, "cos_sin_cache": 2**31 // 63 + 1}
    for index, (name, stride) in enumerate(strides.items()):
        rows = call[name].flatten(1)
        call[name] = memory.as_strided(rows.shape, (stride, 1), 2048 * index).copy_(rows)
    call["slots"].copy_(torch.tensor([SLOTS - 1, 1, 2]))
    call["positions"][:, 0] = CACHE_ROWS - 1
    run_and_judge(rotate, SMALL, call)


@kernel_and_twin
def test_zero_tokens(rotate, device):
    call, guards = make_call(SMALL, device, BF16, tokens=0, **FUSED)
    run_and_judge(rotate, SMALL, call)
    guards.check()
