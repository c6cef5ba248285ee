"""Inputs for `apply_mrope`, and the float64 formula that judges it."""

from dataclasses import dataclass

import pytest
import torch

from sglang_mm_resident.kernels import apply_mrope
from sglang_mm_resident.kernels._mrope.op import apply_mrope_twin
from tests.kernels.guards import Guards

CACHE_ROWS = 64
SLOTS = 9
EPS = 1e-3  # large enough that leaving it out shows
FP32_STEP = 2.0**-24

kernel_and_twin = pytest.mark.parametrize(
    "rotate", [apply_mrope, apply_mrope_twin], ids=["kernel", "twin"]
)


@dataclass(frozen=True)
class Case:
    q_heads: int
    k_heads: int
    head_size: int
    sections: tuple
    interleaved: bool = False
    neox: bool = True
    layout: str | None = None

    @property
    def options(self):
        return {name: value for name, value in vars(self).items() if "heads" not in name}

    @property
    def axes(self):
        """Written apart from the product's; test_mrope_peers.py checks that against its sources."""
        pairs = sum(self.sections)
        axes = torch.zeros(pairs, dtype=torch.long)
        if self.layout == "ernie":
            axes[0 : 2 * self.sections[0] : 2], axes[1 : 2 * self.sections[0] : 2] = 1, 2
        elif self.layout == "glm":
            assert self.sections == (8, 12, 12)
            axes = torch.tensor([0, 1, 2] * 8 + [1, 1, 2, 1, 1, 2, 2, 2])
        elif self.interleaved:
            axes[1 : 3 * self.sections[1] : 3], axes[2 : 3 * self.sections[2] : 3] = 1, 2
        else:
            axes = torch.arange(3).repeat_interleave(torch.tensor(self.sections))
        return axes


CASES = {
    "qwen2.5-vl-7b": Case(28, 4, 128, (16, 24, 24)),
    "qwen2.5-vl-32b-tp2": Case(20, 4, 128, (16, 24, 24)),
    "qwen3-vl": Case(32, 8, 128, (24, 20, 20), interleaved=True),
    "qwen3.5": Case(4, 2, 256, (11, 11, 10), interleaved=True),
    "glm-4.1v": Case(32, 2, 128, (8, 12, 12), neox=False),
    "glm-axis-map": Case(6, 1, 128, (8, 12, 12), interleaved=True, layout="glm"),
    "ernie": Case(20, 4, 128, (22, 22, 20), neox=False, layout="ernie"),
    "head-64": Case(14, 2, 64, (8, 12, 12)),
    "head-80": Case(3, 1, 80, (10, 15, 15), neox=False),
    "head-192": Case(28, 4, 192, (24, 36, 36)),
    "head-256": Case(7, 1, 256, (48, 40, 40), interleaved=True),
    "unaligned": Case(5, 3, 70, (3, 9, 9)),
}


def make_call(case, device, dtype, *, tokens=3, cache_dtype=None, norm=False, kv_write=False):
    """Keyword arguments, with q, k and v as views of one qkv and guards around every buffer."""
    random = torch.Generator().manual_seed(tokens)
    guards = Guards(device)

    def normal(*shape):
        return guards(torch.randn(*shape, generator=random).to(dtype))

    widths = [heads * case.head_size for heads in (case.q_heads, case.k_heads, case.k_heads)]
    q, k, v = normal(tokens, sum(widths)).split(widths, dim=1)
    angles = 7 * torch.rand(CACHE_ROWS, sum(case.sections), generator=random)
    cache = torch.cat([angles.cos(), angles.sin()], dim=1).to(cache_dtype or dtype)
    # No two alike, so that a wrong axis or token shows.
    positions = torch.randperm(CACHE_ROWS, generator=random)[: 3 * tokens].view(3, tokens)
    call = {"q": q, "k": k, "positions": guards(positions), "cos_sin_cache": guards(cache)}
    if norm:
        call["q_norm_weight"] = normal(case.head_size)
        call["k_norm_weight"] = normal(case.head_size)
        call["norm_eps"] = EPS
    if kv_write:
        call["v"] = v
        call["key_buffer"] = normal(SLOTS, case.k_heads, case.head_size)
        call["value_buffer"] = normal(SLOTS, case.k_heads, case.head_size)
        call["slots"] = guards(1 + torch.randperm(SLOTS - 1, generator=random)[:tokens])
    return call | case.options, guards


def run_and_judge(rotate, case, call):
    before = {name: x.cpu().clone() for name, x in call.items() if torch.is_tensor(x)}
    rotate(**call)
    after = {name: call[name].cpu() for name in before}
    for name in ("q", "k"):
        exact, allowed = _formula(case, before, name)
        error = (after[name].double() - exact).abs()
        assert (error <= allowed).all(), f"{name} is off by {(error / allowed).max():.3g} bounds"
    expected = before | {"q": after["q"], "k": after["k"]}
    for token, slot in enumerate(before["slots"].tolist() if "slots" in before else []):
        if 0 < slot < len(before["key_buffer"]):
            expected["key_buffer"][slot].view(-1).copy_(after["k"][token])
            expected["value_buffer"][slot].view(-1).copy_(before["v"][token])
    for name in after:
        assert torch.equal(after[name], expected[name]), name


def _formula(case, inputs, name):
    """The exact result, and the error allowed: half a step of the dtype plus fp32's own."""
    x = inputs[name].double().unflatten(1, (-1, case.head_size))
    # One rounding of each product and one of their sum.
    fp32_error = 2 * FP32_STEP
    weight = inputs.get(f"{name}_norm_weight")
    if weight is not None:
        x = x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight.double()
        # The sum of squares, a reciprocal square root good to two ulps, and two more products.
        fp32_error += 10 * FP32_STEP

    pairs = sum(case.sections)
    pair = torch.arange(pairs)
    cache = inputs["cos_sin_cache"].double()
    rows = inputs["positions"].expand(3, -1)[case.axes].T
    rows = torch.where((rows >= 0) & (rows < len(cache)), rows, len(cache) - 1)
    cos, sin = cache[rows, pair][:, None], cache[rows, pairs + pair][:, None]
    first, second = (pair, pairs + pair) if case.neox else (2 * pair, 2 * pair + 1)
    a, b = x[..., first], x[..., second]

    exact, size = x.clone(), x.abs()
    exact[..., first], size[..., first] = a * cos - b * sin, (a * cos).abs() + (b * sin).abs()
    exact[..., second], size[..., second] = b * cos + a * sin, (b * cos).abs() + (a * sin).abs()

    limits = torch.finfo(inputs[name].dtype)
    step = limits.eps * exact.abs().clamp(min=limits.tiny).log2().floor().exp2()
    return exact.flatten(1), (step / 2 + fp32_error * size).flatten(1)
