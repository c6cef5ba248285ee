"""Our outputs against those of the CUDA kernel that SGLang's server runs."""

import pytest
import torch

from sglang_mm_resident.kernels import silu_mul_fp8_quant
from tests.kernels import silu_formula as f

pytestmark = pytest.mark.gpu


def both(x, counts, scale_format):
    """Each side's code numbers and scales, for the live rows."""
    from sglang.kernels.ops.quantization.per_token_group_quant import per_token_group_quant

    ours = silu_mul_fp8_quant(x, counts, scale_format=scale_format)
    stock = per_token_group_quant(
        x,
        scale_ue8m0=scale_format != "fp32",
        fuse_silu_and_mul=True,
        masked_m=counts,
        column_major_scales=True,
    )
    assert [(a.dtype, a.shape, a.stride()) for a in ours] == [
        (b.dtype, b.shape, b.stride()) for b in stock
    ]
    live, groups = f.live_rows(counts, x.shape[1]), x.shape[2] // 256
    return [
        (f.code_numbers(f.rows_of(codes, live)), f.scale_values(f.rows_of(scales, live), groups))
        for codes, scales in (ours, stock)
    ]


@pytest.fixture(params=[768, 7168])
def inputs(request, device):
    counts = torch.tensor([64, 0, 1, 37], dtype=torch.int32, device=device)
    return f.activations(4, 64, request.param, device), counts


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0_packed"])
def test_equal_where_sglangs_bf16_intermediates_are_exact(inputs, scale_format):
    x, counts = inputs
    x[..., : x.shape[2] // 2] = 64  # silu(64) is 64, and a product with it needs no rounding
    (codes, scales), (stock_codes, stock_scales) = both(x, counts, scale_format)
    torch.testing.assert_close(scales, stock_scales, rtol=2**-22, atol=0)
    # With fp32 scales, a ratio of two bf16 values can lie on a tie, and 1 / scale decides it.
    assert (codes - stock_codes).abs().max() <= 1
    assert (codes != stock_codes).double().mean() <= (0.005 if scale_format == "fp32" else 0)


def test_elsewhere_they_differ_by_its_two_roundings_and_ours_is_nearer(inputs):
    x, counts = inputs
    (codes, scales), (stock_codes, stock_scales) = both(x, counts, "fp32")
    torch.testing.assert_close(scales, stock_scales, rtol=2 * 2**-8, atol=0)
    assert (codes - stock_codes).abs().max() <= 1
    exact, _ = f.formula(x.cpu()[f.live_rows(counts, x.shape[1])])
    wrong, stock_wrong = ((each != exact).double().mean() for each in (codes, stock_codes))
    print(f"codes off the float64 formula: ours {wrong:.4%}, SGLang's {stock_wrong:.4%}")
    assert wrong < stock_wrong / 10
