"""Layouts, refusals, and what a call asks of the host."""

import contextlib
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sglang_mm_resident.kernels import _backend, silu_mul_fp8_quant
from sglang_mm_resident.kernels._silu_fp8.spec import Quantisation, empty_outputs
from tests.kernels import aot
from tests.kernels import silu_formula as f

X = torch.zeros(2, 4, 256, dtype=torch.bfloat16)
COUNTS = torch.zeros(2, dtype=torch.int32)
CODES, SCALES = empty_outputs(X, Quantisation())


@pytest.mark.parametrize(
    ("options", "dtype", "shape", "strides"),
    [
        ({}, torch.float32, (2, 5, 6), (48, 1, 8)),
        ({"scale_format": "ue8m0"}, torch.float32, (2, 5, 6), (48, 1, 8)),
        ({"scale_format": "ue8m0_packed"}, torch.int32, (2, 5, 2), (16, 1, 8)),
        ({"scale_layout": "column_major"}, torch.float32, (2, 5, 6), (30, 1, 5)),
        (
            {"scale_layout": "column_major", "scale_format": "ue8m0_packed"},
            torch.int32,
            (2, 5, 2),
            (10, 1, 5),
        ),
    ],
)
def test_layouts(device, options, dtype, shape, strides):
    x, counts = f.activations(2, 5, 768, device), torch.tensor([2, 5], device=device)
    codes, scales = silu_mul_fp8_quant(x, counts, **options)
    assert codes.dtype == torch.float8_e4m3fn and codes.is_contiguous()
    assert (scales.dtype, scales.shape, scales.stride()) == (dtype, shape, strides)
    f.assert_right((codes, scales), x, counts, scale_format=options.get("scale_format", "fp32"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X[0]}, "x must have shape"),
        ({"x": X.double()}, "x must be torch.float16 or"),
        ({"x": X[..., :128]}, r"multiple of 2 \* group_size \(256\)"),
        ({"x": X.repeat(1, 1, 2)[..., ::2]}, "each row of x must be contiguous"),
        ({"x": X[:, :1].expand(2, 2**29, 256)}, r"fewer than 2\*\*30 rows"),
        ({"tokens_per_expert": [1, 2]}, "tokens_per_expert must be a tensor"),
        ({"tokens_per_expert": COUNTS[:1]}, r"tokens_per_expert must have shape \(2\)"),
        ({"tokens_per_expert": COUNTS.float()}, "tokens_per_expert must be torch.int32 or"),
        ({"tokens_per_expert": COUNTS.to("meta")}, "tokens_per_expert must be on cpu"),
        ({"group_size": 0}, "group_size must be one of"),
        ({"group_size": 128.0}, "group_size must be one of .*, not 128.0"),
        ({"scale_format": "e8m0"}, "scale_format must be one of"),
        ({"scale_layout": "rows"}, "scale_layout must be one of"),
        ({"fp8_dtype": torch.float8_e5m2}, "fp8_dtype must be one of"),
        ({"alpha": 0.0}, "alpha must be a positive"),
        ({"limit": float("nan")}, "limit must be a positive"),
        ({"limit_after_silu": True}, "needs a limit"),
        ({"limit_after_silu": True, "limit": 7, "alpha": 1.7}, "no alpha"),
        ({"expected_rows": -1}, "expected_rows must be an integer, at least 0"),
        ({"out": CODES}, "out must be a pair"),
        ({"out": (CODES[:1], SCALES)}, "codes must have shape"),
        ({"out": (CODES.mT.contiguous().mT, SCALES)}, "codes must be contiguous"),
        ({"out": (CODES, SCALES.int())}, "scales must be torch.float32"),
        ({"out": (CODES[:1].expand(2, 4, 128), SCALES)}, "the elements of out's codes overlap"),
        ({"out": (CODES, SCALES[:, :1].expand(2, 4, 1))}, "the elements of out's scales overlap"),
        ({"out": (CODES, CODES.view(torch.float32)[..., :1])}, "codes overlaps out's scales"),
        ({"out": (X.view(CODES.dtype)[..., :128], SCALES)}, "x overlaps out's codes"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        silu_mul_fp8_quant(**{"x": X, "tokens_per_expert": COUNTS} | change)


def test_a_call_is_two_allocations_and_one_launch():
    ops = Counter()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view:
                ops[op.overloadpacket.__name__] += 1
            return op(*args, **kwargs or {})

    with Recorder():
        launches = aot.capture(lambda: silu_mul_fp8_quant(X, COUNTS))
    assert ops == {"new_empty": 2}
    assert len(launches) == 1


def test_the_twin_reads_no_count(monkeypatch):
    """A meta tensor has no values, so any read of one raises."""
    monkeypatch.setattr(_backend, "uses_triton", lambda tensor: False)
    codes, _ = silu_mul_fp8_quant(X.to("meta"), COUNTS.to("meta"), scale_format="ue8m0_packed")
    assert codes.shape == (2, 4, 128)


@pytest.mark.gpu
def test_amds_fp8_is_refused_by_name_on_nvidia(device):
    refusal = pytest.raises(ValueError, match=r"fp8_dtype .* is for AMD GPUs")
    with contextlib.nullcontext() if torch.version.hip else refusal:
        silu_mul_fp8_quant(X.to(device), COUNTS.to(device), fp8_dtype=torch.float8_e4m3fnuz)


@pytest.mark.gpu
def test_a_captured_graph_follows_new_counts(device):
    x = f.activations(4, 64, 768, device)
    counts = torch.zeros(4, dtype=torch.int32, device=device)
    silu_mul_fp8_quant(x, counts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = silu_mul_fp8_quant(x, counts)
    counts.copy_(torch.tensor([64, 0, 1, 17]))
    f.marked(out)
    graph.replay()
    f.assert_right(out, x, counts)
    f.assert_dead_rows_untouched(out, counts)
