"""The kernel and its twin, each against the float64 formula."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_mm_resident.kernels import _backend, silu_mul_fp8_quant
from sglang_mm_resident.kernels._silu_fp8.spec import SCALE_FORMATS, Quantisation, empty_outputs
from tests.kernels import silu_formula as f
from tests.kernels.guards import Guards, fenced

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
ON_NVIDIA = torch.cuda.is_available() and torch.version.hip is None
FP8_DTYPES = [FN] if ON_NVIDIA else [FN, FNUZ]

# The interpreter computes with numpy, which warns of overflows that the kernel relies on.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["triton", "torch"], autouse=True, scope="module")
def backend(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "torch":
            patch.setattr(_backend, "uses_triton", lambda tensor: False)
        yield


def run(x, counts, **options):
    """Holds live rows to the formula. Dead rows get NaN, and must stay unwritten."""
    counts = torch.as_tensor(counts, dtype=torch.int32, device=x.device)
    x[~f.live_rows(counts, x.shape[1])] = torch.nan
    out = f.marked(empty_outputs(x, Quantisation(**options)))
    codes, scales = silu_mul_fp8_quant(x, counts, out=out, **options)
    assert codes is out[0] and scales is out[1]
    f.assert_right(out, x, counts, **options)
    f.assert_dead_rows_untouched(out, counts)
    return out


def with_products(products, device):
    """An input whose activation is exactly `products`: in fp32, silu(64) is 64."""
    up = torch.tensor(products).reshape(1, -1, 128) / 64
    return torch.cat([torch.full_like(up, 64), up], dim=2).to(device)


def all_rows(x):
    return torch.full(x.shape[:1], x.shape[1], dtype=torch.int32, device=x.device)


@pytest.mark.parametrize("scale_format", SCALE_FORMATS)
@pytest.mark.parametrize("fp8_dtype", FP8_DTYPES)
def test_counts_of_none_one_and_all(device, scale_format, fp8_dtype):
    x = f.activations(4, 5, 768, device)
    run(x, [0, 1, 5, 0], scale_format=scale_format, fp8_dtype=fp8_dtype)


def test_33_groups(device):
    run(f.activations(8, 128, 4224, device), [3, 0, 1, 0, 2, 0, 0, 2], scale_format="ue8m0_packed")


def test_more_rows_than_workers_across_many_experts(device):
    counts = [0] * 40 + [70] + [expert % 3 for expert in range(90)]
    run(f.activations(len(counts), 70, 128, device), counts)


@pytest.mark.parametrize(
    "options",
    [{"limit": 2.5}, {"limit": 2, "limit_after_silu": True}, {"alpha": 1.702, "limit": 3.0}],
    ids=str,
)
def test_clamped_activations(device, options):
    run(f.activations(2, 4, 512, device), [4, 3], **options)


@settings(max_examples=12)
@given(
    counts=st.lists(st.integers(0, 3), min_size=1, max_size=5),
    groups=st.integers(1, 11),
    group_size=st.sampled_from([16, 32, 64, 128, 256]),
    scale_format=st.sampled_from(SCALE_FORMATS),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    alpha=st.sampled_from([None, 1.702]),
)
def test_any_shape(device, counts, groups, group_size, dtype, **options):
    x = f.activations(len(counts), 3, groups * group_size, device, dtype)
    run(x, counts, group_size=group_size, **options)


@pytest.mark.parametrize("scale_format", SCALE_FORMATS)
def test_zero_tiny_and_huge_groups(device, scale_format):
    x = f.activations(1, 4, 128, device)
    x[0, 0] = 0
    x[0, 1] *= 1e-12
    x[0, 2, 128:] *= 1e30
    x[0, 3, :64] = -3e38
    codes, scales = run(x, [4], scale_format=scale_format)
    assert not codes[0, 0].float().any()
    assert (f.scale_values(scales, 1) > 0).all()


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0"])
def test_a_tie_rounds_to_the_even_code(device, scale_format):
    ties = {17.0: 16, 19.0: 20, -17.0: -16, 432.0: 448, 400.0: 384, 2**-10: 0, 3 * 2**-10: 2**-8}
    x = with_products([*ties] + [448.0] * (128 - len(ties)), device)
    codes, scales = silu_mul_fp8_quant(x, all_rows(x), scale_format=scale_format)
    assert scales.item() == 1
    assert codes[0, 0, : len(ties)].float().tolist() == list(ties.values())


@pytest.mark.parametrize("fp8_dtype", FP8_DTYPES)
def test_a_power_of_two_scale_rounds_up_exactly(device, fp8_dtype):
    largest = f.LARGEST[fp8_dtype]
    peaks = [largest * 2**20 * (1 + ulps * 2.0**-23) for ulps in (-1, 0, 1)]
    x = with_products([[peak] * 128 for peak in peaks], device)
    _, scales = silu_mul_fp8_quant(x, all_rows(x), scale_format="ue8m0", fp8_dtype=fp8_dtype)
    assert scales.flatten().tolist() == [2**20, 2**20, 2**21]


@pytest.mark.parametrize("options", [{}, {"limit": 3.0}], ids=str)
def test_a_live_nan_shows_in_its_own_code_only(device, options):
    x = f.activations(1, 1, 128, device)
    x[0, 0, 5] = x[0, 0, 128 + 9] = torch.nan
    codes, scales = silu_mul_fp8_quant(x, all_rows(x), **options)
    assert codes.float().isnan().flatten().nonzero().flatten().tolist() == [5, 9]
    assert scales.isfinite().all()


@pytest.mark.parametrize("scale_format", ["fp32", "ue8m0_packed"])
def test_counts_out_of_range_stay_inside_the_buffers(device, scale_format):
    x = fenced(f.activations(3, 2, 640, "cpu"), device)
    counts = fenced(torch.tensor([-4, 1, 2**40]), device)
    guards = Guards(device)
    # Row-major scales, too.
    out = [
        guards(each) for each in f.marked(empty_outputs(x, Quantisation(scale_format=scale_format)))
    ]
    silu_mul_fp8_quant(x, counts, scale_format=scale_format, out=out)
    guards.check()
    f.assert_right(out, x, counts, scale_format=scale_format)
    f.assert_dead_rows_untouched(out, counts)


def test_strided_inputs(device):
    x = f.activations(3, 4, 256, device).transpose(0, 1)[:, :, 3:259]
    counts = torch.tensor([[3, 9], [0, 9], [2, 9], [1, 9]], device=device)[:, 0]
    f.assert_right(silu_mul_fp8_quant(x, counts), x, counts)


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_2_to_the_31(device, axis):
    def spread(width, dtype):
        """Each stride fits 32 bits, but twice it does not. Untouched pages take no memory."""
        shape, strides = [1, 1, width], [width, width, 1]
        shape[axis], strides[axis] = 3, 2**30 + 256
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    x = spread(256, torch.bfloat16)
    x.copy_(f.activations(*x.shape[:2], 128, device))
    out = silu_mul_fp8_quant(x, all_rows(x), out=(spread(128, FN), spread(1, torch.float32)))
    f.assert_right([each.contiguous() for each in out], x.contiguous(), all_rows(x))


@pytest.mark.parametrize("shape", [(0, 4, 128), (2, 0, 128), (2, 4, 0)])
def test_empty_inputs(device, shape):
    x = f.activations(*shape, device)
    codes, scales = silu_mul_fp8_quant(x, all_rows(x))
    assert codes.shape == shape
    assert scales.shape == (*shape[:2], shape[2] // 128)
