"""Conversions and masks in a kernel equal torch's: in the corrected interpreter, and on a GPU."""

import pytest
import torch
import triton
import triton.language as tl

import sglang_mm_resident.kernels  # noqa: F401  (importing it corrects the interpreter)

FP8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz]


@triton.jit
def _convert(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + at, mask=at < count)
    tl.store(target + at, values.to(target.dtype.element_ty), mask=at < count)


@triton.jit
def _fill(target, count, wanted):
    at = tl.arange(0, 4)
    tl.store(target + at, 1.0, mask=(at < count) & (wanted > 2))


def convert(values, dtype, device):
    out = torch.empty(values.shape, dtype=dtype, device=device)
    block = 1024 if device.type == "cuda" else 1 << 16
    _convert[(triton.cdiv(len(values), block),)](values.to(device), out, len(values), block)
    return out.cpu()


def native(dtypes):
    """On a GPU, only the FP8 type that it converts in hardware."""
    if not torch.cuda.is_available():
        return dtypes
    if torch.version.hip:
        return [dtype for dtype in dtypes if dtype != torch.float8_e4m3fn]
    missing = FP8 if torch.cuda.get_device_capability() < (8, 9) else [torch.float8_e4m3fnuz]
    return [dtype for dtype in dtypes if dtype not in missing]


def every_finite(dtype):
    bits = {1: torch.uint8, 2: torch.int16}[dtype.itemsize]
    values = torch.arange(256**dtype.itemsize).to(bits).view(dtype)
    return values[values.float().isfinite()]


@pytest.mark.parametrize("dtype", native([torch.bfloat16, *FP8]), ids=str)
def test_narrowing_rounds_to_nearest_even_at_every_boundary(dtype, device):
    exact = every_finite(dtype).double().unique()
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    infinity = torch.tensor(torch.inf)
    values = torch.cat([exact.float(), ties, ties.nextafter(infinity), ties.nextafter(-infinity)])
    assert torch.equal(convert(values, dtype, device).float(), values.to(dtype).float())


@pytest.mark.parametrize("dtype", native([torch.bfloat16, *FP8]), ids=str)
def test_widening_is_exact(dtype, device):
    values = every_finite(dtype)
    assert torch.equal(convert(values, torch.float32, device), values.float())


@pytest.mark.parametrize("dtype", native(FP8), ids=str)
def test_fp8_saturates_and_keeps_nan(dtype, device):
    largest = {torch.float8_e4m3fn: 448.0, torch.float8_e4m3fnuz: 240.0}[dtype]
    got = convert(torch.tensor([500.0, -1e30, torch.nan]), dtype, device).float()
    assert got[:2].tolist() == [largest, -largest]
    assert got[2].isnan()


@pytest.mark.parametrize(("wanted", "expected"), [(3, [1, 1, 1, 0]), (2, [0, 0, 0, 0])])
def test_a_scalar_comparison_can_be_part_of_a_mask(wanted, expected, device):
    _fill[(1,)](out := torch.zeros(4, device=device), 3, wanted)
    assert out.tolist() == expected
