"""The overlap checks, against the set of bytes that each tensor really covers."""

import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sglang_mm_resident.kernels._checks import apart

MEMORY = torch.zeros(2048, dtype=torch.uint8)
# (dtype, first element, [(size, stride), ...])
views = st.tuples(
    st.sampled_from([torch.uint8, torch.int16]),
    st.integers(0, 12),
    st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 2, 3, 8, 16, 40])), max_size=3),
)


def require_apart(a, b):
    apart({"a": a, "b": b}, written=["a"])(a, b)


def view_and_bytes(dtype, first, axes):
    sizes, strides = [size for size, _ in axes], [stride for _, stride in axes]
    offsets = itertools.product(*([n * stride for n in range(size)] for size, stride in axes))
    elements = [first + sum(each) for each in offsets]
    covered = [at * dtype.itemsize + byte for at in elements for byte in range(dtype.itemsize)]
    return MEMORY.view(dtype).as_strided(sizes, strides, first), covered


@settings(max_examples=200)
@given(views, views)
@example((torch.uint8, 0, [(4, 8), (4, 1)]), (torch.uint8, 3, [(4, 8), (4, 1)]))
@example((torch.uint8, 8, [(4, 8), (4, 1)]), (torch.uint8, 5, [(2, 8), (4, 1)]))
def test_two_views_that_share_a_byte_are_refused(first, second):
    (a, a_bytes), (b, b_bytes) = view_and_bytes(*first), view_and_bytes(*second)
    if set(a_bytes) & set(b_bytes):
        with pytest.raises(ValueError, match=r"a overlaps b|elements of a overlap"):
            require_apart(a, b)


@pytest.mark.parametrize("rows", [0, 1, 5])
@pytest.mark.parametrize("dim", [0, 1])
def test_the_parts_of_a_split_are_apart(rows, dim):
    for a, b in itertools.permutations(torch.zeros(rows, 7, 2).tensor_split(3, dim), 2):
        require_apart(a, b)


@given(views)
def test_an_output_that_repeats_a_byte_is_refused(view):
    tensor, covered = view_and_bytes(*view)
    apart({"out": tensor.clone(memory_format=torch.contiguous_format)}, ["out"])
    if len(set(covered)) < len(covered):
        with pytest.raises(ValueError, match="the elements of out overlap"):
            apart({"out": tensor}, ["out"])
