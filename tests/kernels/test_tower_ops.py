"""The vision tower's kernels and their twins, against float64 formulas."""

import itertools

import pytest
import torch

from sglang_mm_resident.kernels._add_blend import add_blend, add_blend_twin
from sglang_mm_resident.kernels._add_norm import add_norm, add_norm_twin
from sglang_mm_resident.kernels._frame_attention import frame_attention, frame_attention_twin
from sglang_mm_resident.kernels._linear_activation import linear_activation, linear_activation_twin
from sglang_mm_resident.kernels._vision_rotary import vision_rotary, vision_rotary_twin
from sglang_mm_resident.kernels._window_attention import window_attention, window_attention_twin
from tests.kernels import aot
from tests.kernels.guards import Guards, fenced

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def packed(rows, heads, head_size, dtype):
    angles = 9 * torch.randn(rows, head_size // 2)
    qkv = torch.randn(rows, 3, heads, head_size).to(dtype)
    return qkv, torch.stack((angles.cos(), angles.sin()), dim=1)


def rotated(qkv, cos_sin):
    turn = torch.complex(*cos_sin.double().unbind(1))[:, None, None]
    turned = torch.complex(*qkv[:, :2].double().chunk(2, dim=-1)) * turn
    return torch.cat((torch.cat((turned.real, turned.imag), dim=-1), qkv[:, 2:].double()), dim=1)


def assert_rounded_once(got, right, atol=3e-6):
    half_step = torch.finfo(got.dtype).eps / 2
    torch.testing.assert_close(got.cpu().double(), right, rtol=half_step, atol=atol)


@dtypes
@pytest.mark.parametrize("op", [vision_rotary, vision_rotary_twin])
@pytest.mark.parametrize("shape", [(7, 16, 72), (7, 16, 80), (1, 1, 32), (45, 3, 20)], ids=str)
def test_rotary_turns_q_and_k_and_leaves_v(op, shape, dtype, device):
    qkv, cos_sin = packed(*shape, dtype)
    guards = Guards(device)
    got = guards(qkv)
    op(got, fenced(cos_sin, device))
    guards.check()
    assert_rounded_once(got, rotated(qkv, cos_sin))
    assert torch.equal(got[:, 2].cpu(), qkv[:, 2])


@dtypes
@pytest.mark.parametrize("op", [vision_rotary, vision_rotary_twin])
@pytest.mark.parametrize("shape", [(7, 16, 64), (45, 3, 20)], ids=str)
def test_rotary_may_norm_each_head_first(op, shape, dtype, device):
    qkv, cos_sin = packed(*shape, dtype)
    gains, guards, normed = torch.randn(2, shape[2]).to(dtype), Guards(device), qkv.double()
    got = guards(qkv)
    op(got, *(fenced(each, device) for each in (cos_sin, *gains)), 0.25)
    guards.check()
    normed[:, :2] *= gains[:, None] / (normed[:, :2].square().mean(-1, True) + 0.25).sqrt()
    assert_rounded_once(got, rotated(normed, cos_sin))


@dtypes
@pytest.mark.parametrize("op", [add_norm, add_norm_twin])
@pytest.mark.parametrize("shape", [(3, 1280), (3, 1152), (2, 4608), (37, 64), (1, 50)], ids=str)
@pytest.mark.parametrize(("adds", "shifts"), [(True, False), (False, True), (False, False)])
@pytest.mark.parametrize("centres", [True, False])
def test_add_norm_follows_the_formula(op, shape, adds, shifts, centres, dtype, device):
    residual, update = (torch.randn(2, *shape) + 2).to(dtype)
    weight, bias = torch.randn(2, shape[1]).to(dtype)
    guards = Guards(device)
    summed = guards(residual)
    given = (update if adds else None, weight, bias if centres else None)
    offset = torch.randn(shape[1])
    given = [x if x is None else fenced(x, device) for x in (*given, offset if shifts else None)]
    got = op(summed, *given[:3], 0.25, given[3])
    guards.check()
    x = residual.double() + adds * update.double()
    assert_rounded_once(summed, x)
    x += shifts * offset
    x -= centres * x.mean(1, keepdim=True)
    assert_rounded_once(got, x / (x.square().mean(1, True) + 0.25).sqrt() * weight + centres * bias)


@dtypes
@pytest.mark.parametrize("op", [add_blend, add_blend_twin])
@pytest.mark.parametrize("shape", [(5, 1152), (1, 50)], ids=str)
def test_add_blend_follows_the_formula(op, shape, dtype, device):
    x, table = torch.randn(shape).to(dtype), torch.randn(9, shape[1]).to(dtype)
    picks, shares = torch.randint(9, (len(x), 4), dtype=torch.int32), torch.rand(len(x), 4)
    guards = Guards(device)
    got = guards(x)
    op(got, *(fenced(each, device) for each in (table, picks, shares)))
    guards.check()
    assert_rounded_once(got, x.double() + (table.double()[picks] * shares[..., None]).sum(1))


@dtypes
@pytest.mark.parametrize("head_size", [80, 72, 32, 20, 120])
def test_window_attention_follows_the_formula(head_size, dtype, device):
    bounds = torch.tensor([0, 64, 68, 68, 100, 149, 149], dtype=torch.int32)
    qkv, cos_sin = packed(149, 2, head_size, dtype)
    q, k, v = rotated(qkv, cos_sin).permute(1, 2, 0, 3)
    window = torch.bucketize(torch.arange(149), bounds, right=True)
    scores = (q @ k.mT / head_size**0.5).masked_fill(window[:, None] != window, -torch.inf)
    right = (scores.softmax(-1) @ v).transpose(0, 1)
    inputs = [fenced(x, device) for x in (qkv, cos_sin, bounds)]
    step = torch.finfo(dtype).eps
    for got in (window_attention(*inputs, 64), window_attention_twin(*inputs, 64)):
        # q, k, the softmax's weights and the result are each rounded once.
        torch.testing.assert_close(got.cpu().double(), right, rtol=step, atol=2 * step + 2e-6)
    assert torch.equal(inputs[0].cpu(), qkv)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("op", [linear_activation, linear_activation_twin])
@pytest.mark.parametrize(("gated", "biased"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("shape", [(1, 16, 8), (130, 272, 72), (1160, 528, 64)], ids=str)
def test_linear_activation_follows_the_formula(shape, gated, biased, op, dtype, device):
    rows, outputs, inputs = shape
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5
    given = [each.to(dtype) for each in (x, weight, torch.randn(outputs))][: 2 + biased]
    y = torch.nn.functional.linear(*(each.double() for each in given))
    gate, value = y.chunk(2, dim=1)
    right = gate * gate.sigmoid() * value if gated else y * (1.702 * y).sigmoid()
    x, weight, bias = [*(fenced(each, device) for each in given), None][:3]
    assert_rounded_once(op(x, weight, bias, gated), right, atol=1e-5)


@pytest.mark.parametrize("op", [frame_attention, frame_attention_twin])
@pytest.mark.parametrize(
    ("lengths", "size", "dtype"),
    [
        ((127, 130, 0, 1, 256, 0), 72, torch.float32),
        ((1,) * 129 + (140,), 12, torch.float32),
        ((200, 30), 64, torch.float16),
        ((3, 129), 80, torch.bfloat16),
    ],
    ids=["edges of tiles", "many frames", "no rest", "bf16"],
)
def test_frame_attention_follows_the_formula(lengths, size, dtype, op, device):
    qkv, _ = packed(sum(lengths), 1 + (len(lengths) < 9), size, dtype)
    right = []
    for q, k, v in (frame.unbind(1) for frame in qkv.double().split(lengths)):
        weights = (torch.einsum("qhd,khd->hqk", q, k) / size**0.5).softmax(-1)
        right.append(torch.einsum("hqk,khd->qhd", weights, v))
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    got = op(fenced(qkv, device), fenced(bounds, device)).cpu().double()
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(got, torch.cat(right), atol=tolerance, rtol=0)


def _frame_attention_on_each_card():
    def launch(rows, frames, size=72):
        given = packed(rows, 16, size, torch.bfloat16)[0], torch.zeros(frames + 1).int()
        return aot.capture(lambda: frame_attention(*given))[0]

    variants = {launch(*sizes).variant("sm_80") for sizes in ((4, 1), (512, 16), (900, 31))}
    cards = {"sm_80": 72, "sm_89": 80, "sm_100": 64}
    return variants, [launch(4, 1, n).compile(card).metadata.shared for card, n in cards.items()]


def test_one_frame_attention_compiles_for_each_card_and_serves_every_size():
    variants, shared = aot.without_interpreter(_frame_attention_on_each_card)
    assert len(variants) == 1 and max(shared) <= 99 * 1024


def test_a_nan_stays_in_its_window(device):
    qkv, cos_sin = (x.to(device) for x in packed(12, 1, 80, torch.float32))
    qkv[4:8] = torch.nan
    bounds = torch.arange(0, 13, 4, dtype=torch.int32, device=device)
    spoilt = window_attention(qkv, cos_sin, bounds, 64).isnan().flatten(1).any(1)
    assert spoilt.tolist() == [False] * 4 + [True] * 4 + [False] * 4


def test_arguments_that_do_not_fit_are_refused_by_name():
    qkv, cos_sin = packed(4, 2, 80, torch.float32)
    bounds, x = torch.tensor([0, 4], dtype=torch.int32), torch.ones(4, 8)
    for name, call in (
        ("qkv", lambda: vision_rotary(qkv[:, :, :1], cos_sin)),
        ("qkv", lambda: vision_rotary(qkv, cos_sin[:3])),
        ("cos_sin", lambda: window_attention(qkv, cos_sin.half(), bounds, 64)),
        ("bounds", lambda: window_attention(qkv, cos_sin, bounds.long(), 64)),
        ("longest", lambda: window_attention(qkv, cos_sin, bounds, 256)),
        ("weight", lambda: linear_activation(x, x, x[:, 0], False)),
        ("x", lambda: linear_activation(x.half(), torch.ones(8, 8), x[0], False)),
        ("update", lambda: add_norm(x, x[:3], x[0], None, 0.1)),
        ("bias", lambda: add_norm(x, None, x[0], x[0, :4], 0.1)),
        ("table", lambda: add_blend(x, x[:, :4], x.int(), x)),
        ("picks", lambda: add_blend(x, x, x.long(), x)),
        ("shares", lambda: add_blend(x, x, x.int(), x[:3])),
        ("offset", lambda: add_norm(x, None, x[0], None, 0.1, x)),
    ):
        with pytest.raises(ValueError, match=f"^{name} must"):
            call()


def _variants_and_ptx():
    def launches(rows):
        qkv, cos_sin = packed(rows, 16, 80, torch.bfloat16)
        x, bounds = qkv[:, 0].flatten(1).contiguous(), torch.zeros(rows + 1, dtype=torch.int32)
        return aot.capture(
            lambda: (
                vision_rotary(qkv, cos_sin),
                vision_rotary(*packed(rows, 16, 64, torch.bfloat16), x[0, :64], x[0, :64], 1e-5),
                add_norm(x, x, x[0], None, 1e-6),
                add_norm(x, None, x[0], x[0], 1e-6, x[0].float()),
                add_blend(x, x, bounds.new_zeros(rows, 4), torch.ones(rows, 4)),
                window_attention(qkv, cos_sin, bounds, 64),
                linear_activation(x, x.new_empty(6848, 1280), x.new_empty(6848), True),
                linear_activation(x, x.new_empty(6848, 1280), None, True),
            )
        )

    variants = {tuple(each.variant("sm_90") for each in launches(rows)) for rows in (1, 5, 32)}
    return variants, [each.compile("sm_90").asm["ptx"] for each in launches(5)]


def test_one_compiled_kernel_serves_every_size_with_wide_loads():
    variants, listings = aot.without_interpreter(_variants_and_ptx)
    assert len(variants) == 1
    assert len(listings) == 8
    assert all("ld.global.v4" in ptx and "ld.global.b16" not in ptx for ptx in listings[:6])
    assert all("wgmma.mma_async.sync.aligned.m64n256k16" in ptx for ptx in listings[6:])
