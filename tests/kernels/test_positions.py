import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_mm_resident._state.deltas import DeltaPool
from sglang_mm_resident.kernels import _positions, decode_positions
from sglang_mm_resident.kernels._checks import INTEGERS
from tests.kernels.aot import TARGETS, capture, without_interpreter

DELTAS = [0, -2, -240, 7, 0, 2**33]
ONES = torch.ones(3, 2, dtype=torch.int64)
DTYPES = list(itertools.product(INTEGERS, repeat=2))
both = pytest.mark.parametrize("backend", ["triton", "torch"])
rows = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 300)), min_size=1, max_size=9)


def served_by(backend):
    return mock.patch.object(_positions, "uses_triton", lambda _: backend == "triton")


def on(device, values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=device)


@both
@pytest.mark.parametrize(("length_type", "slot_type"), DTYPES)
@pytest.mark.parametrize("size", [0, 1, 513, 1024])
def test_decode(device, backend, size, length_type, slot_type):
    lengths, slots = [300 + 3 * i for i in range(size)], [i % 6 for i in range(size)]
    given = on(device, lengths, length_type), on(device, slots, slot_type), on(device, DELTAS)
    with served_by(backend):
        got = decode_positions(*given)
    assert got.tolist() == [[n - 1 + DELTAS[s] for n, s in zip(lengths, slots, strict=True)]] * 3
    assert got.dtype == torch.int64 and got.is_contiguous()


@both
def test_decode_into_a_wider_buffer_from_strided_inputs(device, backend):
    buffer = torch.full((3, 8), -9, device=device)
    lengths, slots = on(device, [21, 5, 300, 5, 0])[::2], on(device, [1, 3, 2, 3, 0])[::2]
    out = buffer[:, 1:4]
    with served_by(backend):
        assert decode_positions(lengths, slots, on(device, DELTAS), out=out) is out
    assert buffer.tolist() == [[-9, 18, 59, 0, -9, -9, -9, -9]] * 3


def test_kernel_reads_nothing_outside_the_pool(device):
    deltas = on(device, [99, 0, -2, 99])[1:3]
    got = decode_positions(on(device, [5, 5, 5]), on(device, [-1, 1, 2]), deltas)
    assert got[0].tolist() == [4, 2, 4]


@both
@settings(max_examples=25)
@given(rows=rows, padding=st.integers(0, 3), width=st.integers(1, 70))
def test_ragged_and_uniform(device, backend, rows, padding, width):
    slots, lengths = (on(device, column, torch.int32) for column in zip(*rows, strict=True))
    deltas, starts = on(device, DELTAS), lengths.cumsum(0, dtype=torch.int32) - lengths
    for kind, offsets, layout in (
        (
            "ragged",
            [DELTAS[s] for s, n in rows for _ in range(n)] + [0] * padding,
            (starts, lengths),
        ),
        ("uniform", [DELTAS[s] for s, _ in rows for _ in range(width)], ()),
    ):
        indices = [7 * i % 1000 for i in range(len(offsets))]
        with served_by(backend):
            got = getattr(_positions, kind)(on(device, indices), slots, deltas, *layout)
        assert got.tolist() == [[i + d for i, d in zip(indices, offsets, strict=True)]] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seq_lens": torch.ones(2)}, "seq_lens must be torch.int32 or torch.int64"),
        (
            {"slots": torch.ones(2, 1, dtype=torch.int64)},
            r"slots must have shape \(2\), not \(2, 1\)",
        ),
        ({"slots": torch.ones(3, dtype=torch.int64)}, r"slots must have shape \(2\), not \(3\)"),
        ({"deltas": torch.ones(4)}, "deltas must be torch.int64"),
        (
            {"slots": torch.ones(2, dtype=torch.int64, device="meta")},
            "slots must be on cpu, not meta",
        ),
        ({"out": torch.ones(3, 3, dtype=torch.int64)}, r"out must have shape \(3, 2\)"),
        ({"out": torch.ones(2, dtype=torch.int64).expand(3, 2)}, "the elements of out overlap"),
        ({"slots": [1, 1]}, "slots must be a tensor, not list"),
        ({"out": [[0, 0]] * 3}, "out must be a tensor, not list"),
        ({"out": ONES, "deltas": ONES[2]}, "out overlaps deltas"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = dict.fromkeys(("seq_lens", "slots", "deltas"), torch.ones(2, dtype=torch.int64))
    with pytest.raises(ValueError, match=message):
        decode_positions(**good | change)


def test_empty_batch_launches_nothing(device):
    empty = on(device, [])
    assert capture(lambda: decode_positions(empty, empty, on(device, DELTAS))) == []


def test_pool_guards_the_padding_row_and_uneven_rows(device):
    pool = DeltaPool(4, device)
    with pytest.raises(ValueError, match="padding rows keep delta 0"):
        pool.admit(0, -2, "request")
    with pytest.raises(ValueError, match="3 tokens do not split over 2 rows"):
        pool.uniform(on(device, [1, 2, 3]), on(device, [1, 2]))


def _compile_everywhere():
    def serve(size, skip):
        ints = torch.ones(4 * size + skip, dtype=torch.int64)[skip:]
        slots, deltas = ints[:size], ints[: size + 1]
        decode_positions(slots, slots, deltas)
        _positions.uniform(ints, slots, deltas)
        _positions.ragged(ints, slots, deltas, slots.int(), slots.int())

    shapes = itertools.product((1, 2, 16, 17, 1024), (0, 1))
    launches = capture(lambda: [serve(*shape) for shape in shapes])
    variants = {call.variant("sm_90"): call for call in launches}
    return [
        {target: len(call.compile(target).kernel) for target in TARGETS}
        for call in variants.values()
    ]


def test_two_kernels_serve_every_size_and_compile_for_every_target():
    binaries = without_interpreter(_compile_everywhere)
    assert len(binaries) == 2
    for sizes in binaries:
        assert sizes.keys() == {"sm_80", "sm_89", "sm_90", "sm_100", "gfx942"}
        assert all(sizes.values())


@pytest.mark.gpu
def test_graph_replay_sees_a_newly_admitted_delta(device):
    pool, lengths, slots = DeltaPool(4, device), on(device, [21]), on(device, [1])
    pool.uniform(lengths, slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = decode_positions(lengths, slots, pool.deltas)
    pool.admit(1, -2, "request")
    pool.uniform(lengths, slots)
    graph.replay()
    assert captured.flatten().tolist() == [18] * 3
