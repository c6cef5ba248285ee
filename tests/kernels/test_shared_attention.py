"""Shared attention and its twin, against each row's own attention in float64."""

import random

import pytest
import torch

from sglang_mm_resident.kernels._shared_attention import op, plan
from sglang_mm_resident.kernels._shared_attention.twin import shared_attention_twin
from tests.kernels import aot

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# By rank: what each row shares with the next, and each row's length.
NESTED = (512, 256, 256, 0, 272, 0), (530, 513, 300, 257, 273, 300, 900)
MANY = (256,) * 10, tuple(range(257, 268))


def batch(common, ranked_lengths, tiling, page_size, dtype, device=DEVICE):
    """Shuffled rows and pages, a row of padding, and NaN wherever no row has a key."""
    torch.manual_seed(0)
    order = torch.randperm(len(ranked_lengths)).tolist()
    lengths = [*(ranked_lengths[order.index(row)] for row in range(len(order))), 1]
    width = -(-max(lengths) // page_size)
    page_table = torch.randperm(len(lengths) * width, dtype=torch.int32).view(-1, width)
    for rank, shared in enumerate(common):
        pages = slice(shared // page_size)
        page_table[order[rank + 1], pages] = page_table[order[rank], pages]
    shape = (2, page_table.numel() * page_size, tiling.kv_heads, tiling.head_size)
    cache = torch.full(shape, torch.nan, dtype=dtype)
    q = torch.randn(len(lengths), tiling.heads, tiling.head_size).to(dtype)
    keys = [torch.arange(length) for length in lengths]
    slots = [
        page_table[row, n // page_size] * page_size + n % page_size for row, n in enumerate(keys)
    ]
    for own in slots:
        cache[:, own] = torch.randn(2, len(own), *shape[2:]).to(dtype)
    scale, right = 2 * tiling.head_size**-0.5, []
    for query, own in zip(q.double(), slots, strict=True):
        k, v = cache[:, own].double().repeat_interleave(tiling.heads // tiling.kv_heads, 2)
        weights = (scale * torch.einsum("hd,nhd->hn", query, k)).softmax(-1)
        right.append(torch.einsum("hn,nhd->hd", weights, v))
    table = torch.from_numpy(plan.table(order, lengths, plan.shared_spans(common), tiling))
    k, v = cache.unflatten(1, (-1, page_size))
    tensors = (torch.empty_like(q), q, k, v, page_table, torch.tensor(lengths).int(), table)
    return [*(tensor.to(device) for tensor in tensors), scale], torch.stack(right)


def assert_right(rows, shape, page_size, dtype, programs=None):
    tiling = op.tiling_for(*shape, DEVICE)
    tiling = plan.Tiling(**vars(tiling) | {"programs": programs or tiling.programs})
    arguments, right = batch(*rows, tiling, page_size, dtype)
    tolerance = max(3 * torch.finfo(dtype).eps, 2e-5)
    for run in (lambda *args: op.shared_attention(*args, tiling), shared_attention_twin):
        out = arguments[0].fill_(torch.nan)
        run(*arguments)
        torch.testing.assert_close(out.cpu().double(), right, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("rows", "shape", "page_size", "dtype"),
    [
        (NESTED, (4, 2, 64), 1, torch.float32),
        (NESTED, (4, 1, 256), 16, torch.float16),
        (MANY, (7, 1, 128), 4, torch.bfloat16),
    ],
)
def test_each_row_gets_its_own_attention(rows, shape, page_size, dtype):
    assert_right(rows, shape, page_size, dtype, programs=12)


@pytest.mark.parametrize("programs", [2, None], ids=["few programs", "the device's"])
def test_a_window_picks_rows_out_of_a_mixed_step(programs):
    tiling = op.tiling_for(4, 2, 64, DEVICE)
    tiling = plan.Tiling(**vars(tiling) | {"programs": programs or 2 * tiling.programs})
    (_, q, k, v, page_table, lengths, table, scale), right = batch(*NESTED, tiling, 4, torch.half)
    count = len(q)

    def among(rows, before, after, filler):
        larger = rows.new_full((before + count + after, *rows.shape[1:]), filler)
        larger[before : before + count] = rows
        return larger

    q = among(q, 11, 600, torch.nan)
    keys = k, v, among(page_table, 3, 600, -(2**30)), among(lengths, 3, 600, 9)
    for run, tile in ((op.shared_attention, [tiling]), (shared_attention_twin, [])):
        out = torch.full_like(q, 7)
        run(out, q, *keys, table, scale, *tile, lengths.new_tensor([11, 3, count]))
        expected = among(right, 11, 600, 7)
        torch.testing.assert_close(out.cpu().double(), expected, atol=3e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(32, 8, 128), (28, 4, 128), (16, 4, 256), (16, 2, 256)], ids=str)
@pytest.mark.parametrize("page_size", [1, 64])
def test_full_size_heads_and_long_prefixes(shape, page_size):
    rows = (3072,) * 19 + (1024, 0), (*range(3073, 3093), 1500, 5000)
    assert_right(rows, shape, page_size, torch.bfloat16)


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_covers_each_key_once_and_fits_its_buffers(seed):
    draw = random.Random(seed)
    rows = draw.choice([1, 2, 9, 70, plan.MOST_ROWS])
    common = [draw.choice([0, 300, 600, 900, draw.randrange(9000)]) for _ in range(rows - 1)]
    floors = map(max, [0, *common], [*common, 0])
    ranked = [floor + draw.choice([1, 90, 20_000]) for floor in floors]
    order = draw.sample(range(rows), rows)
    lengths = [ranked[order.index(row)] for row in range(rows)]
    tiling = plan.Tiling(*draw.choice([(32, 8), (7, 1), (2, 2)]), 128, draw.choice([2, 264]))
    table = plan.table(order, lengths, plan.shared_spans(common), tiling)
    assert len(table) <= tiling.table_size
    reached, parts = [0] * rows, []
    records = table[plan.ROWS_AT : plan.TASKS_AT].reshape(-1, plan.ROW_FIELDS).tolist()
    tasks = table[plan.TASKS_AT :].reshape(table[0], plan.TASK_FIELDS).tolist()
    for start, end, source, first, count, part in tasks:
        assert all(n >= end for n in common[order.index(source) : first + count - 1])
        for row in order[first : first + count]:
            assert reached[row] == start < end < lengths[row] and part < records[row][2]
            reached[row] = end
            parts.append(records[row][1] + part)
    assert reached == [record[0] for record in records[:rows]]
    assert sorted(parts) == list(range(sum(record[2] for record in records)))
    assert len(parts) <= tiling.most_parts(rows)


def shared_memory():
    tiling = op.tiling_for(32, 8, 128, torch.device("cpu"))
    arguments, _ = batch((256,), (257, 258), tiling, 1, torch.bfloat16, "cpu")
    windows = None, torch.zeros(3, dtype=torch.int32)
    launches = aot.capture(lambda: [op.shared_attention(*arguments, tiling, w) for w in windows])
    return [launch.compile("sm_90").metadata.shared for launch in launches]


def test_two_programs_fit_a_hopper_multiprocessor():
    sizes = aot.without_interpreter(shared_memory)
    assert len(sizes) == 4 and 2 * max(sizes) <= 226 * 1024
