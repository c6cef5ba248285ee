"""A step's attention and its twin, against each token's own attention in float64."""

import dataclasses
import random
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from sglang_mm_resident.kernels._chip import chip_of
from sglang_mm_resident.kernels._step_attention import op, plan, tiles
from sglang_mm_resident.kernels._step_attention.step import NO_PLAN, Step, most_parts
from sglang_mm_resident.kernels._step_attention.twin import step_attention_twin
from tests.kernels import aot
from tests.kernels.guards import Guards

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BF16, E4M3, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
# Heads, KV heads and their size: Qwen3-VL-8B, Qwen2.5-VL-7B, Qwen3.5-9B and 35B, PaddleOCR-VL.
SHAPES = (32, 8, 128), (28, 4, 128), (16, 4, 256), (16, 2, 256), (16, 2, 128)


class Rows(NamedTuple):
    prompts: tuple = ()  # cached keys and new tokens
    lengths: tuple = ()  # of the decode rows, by rank
    common: tuple = ()  # keys that each shares with the next
    padding: int = 0  # empty rows, and as many tokens of no row


MIXED = Rows(((0, 37), (150, 3), (0, 1)), (1, 70, 129), padding=2)
SHARING = Rows(((20, 18),), (530, 513, 300, 257, 273, 300, 900), (512, 256, 256, 0, 272, 0), 2)
UNEQUAL = Rows((), (3, 1400, 17))
LATE_PIECE = Rows(((700, 20),), (9,))
# Alone, a short prompt's keys are split too, and its first tokens see none of the last piece.
LONE_PROMPT = Rows(((0, 270),))


def tiling_of(shape, programs=None, chip=None):
    tiling = op.tiling_for(*shape, chip or chip_of(DEVICE))
    return dataclasses.replace(tiling, programs=programs or tiling.programs)


def table_of(rows, order, tiling):
    table = torch.zeros(tiling.table_size, dtype=torch.int32)
    if rows.common:
        packed = plan.table(order, plan.shared_spans(rows.common), tiling)
        table[: len(packed)] = torch.from_numpy(packed)
    return table


class Case:
    """Shuffled rows and pages, guards around each buffer, and NaN wherever no row has a key."""

    def __init__(self, rows, tiling, page_size=1, dtype=torch.float32, cache=None, device=DEVICE):
        torch.manual_seed(0)
        order, prompts = torch.randperm(len(rows.lengths)).tolist(), len(rows.prompts)
        decoding = [rows.lengths[order.index(row)] for row in range(len(order))]
        self.lengths = [*map(sum, rows.prompts), *decoding, *[0] * rows.padding]
        self.new = [*(n for _, n in rows.prompts), *[1] * len(order), *[0] * rows.padding]
        sizes = [-(-length // page_size) for length in self.lengths]
        pages = torch.randperm(sum(sizes) + 1).split([*sizes, 1])
        for rank, shared in enumerate(rows.common):
            one, other = (pages[prompts + row] for row in order[rank : rank + 2])
            other[: shared // page_size] = one[: shared // page_size]
        self.slots = [
            (own[:, None] * page_size + torch.arange(page_size)).flatten()[:length]
            for own, length in zip(pages, self.lengths, strict=False)
        ]
        shape = (2, (sum(sizes) + 1) * page_size, tiling.kv_heads, tiling.head_size)
        keys, used = torch.full(shape, torch.nan), torch.cat(self.slots).unique()
        keys[:, used] = torch.randn(2, len(used), *shape[2:])
        self.guards, tokens = Guards(device), sum(self.new) + rows.padding
        self.cache = self.guards(keys.to(cache or dtype))
        qkv = torch.randn(tokens, tiling.heads + 2, tiling.head_size).to(dtype)
        self.q = self.guards(qkv)[:, : tiling.heads]
        self.out = self.guards(torch.empty_like(qkv[:, : tiling.heads]))
        self.scales = 2 * tiling.head_size**-0.5, 0.75 if cache else 1.0

        size = len(self.lengths), tokens, max(self.lengths)
        blank = Step.blank(tiling, table_of(rows, order, tiling), page_size, *size)
        buffers = {name: each for name, each in vars(blank).items() if torch.is_tensor(each)}
        guarded = {name: self.guards(each) for name, each in buffers.items()}
        self.step = dataclasses.replace(blank, **guarded)
        self.first_planned = prompts if rows.common else NO_PLAN

    def load(self):
        table = torch.nn.utils.rnn.pad_sequence(self.slots[::-1], True, -(2**30)).int()
        given = table, *map(torch.tensor, (range(len(table))[::-1], self.lengths, self.new))
        self.step.load(*map(self.guards, given), self.first_planned)
        tiles.cut(self.step)

    def run(self, attention=op.step_attention):
        k, v = self.cache.unflatten(1, (-1, self.step.page_size))
        attention(self.out.fill_(7), self.q, k, v, self.step, *self.scales)

    def right(self):
        found, q = torch.zeros_like(self.q, dtype=torch.float64), self.q.double()
        first, (scale, value_scale) = 0, self.scales
        for slots, new in zip(self.slots, self.new, strict=True):
            k, v = self.cache[:, slots.to(q.device)].double()
            queries = q[first : first + new].unflatten(1, (k.shape[1], -1))
            scores = scale * torch.einsum("thgd,nhd->hgtn", queries, k)
            ahead = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(len(slots) - new + 1)
            weights = scores.masked_fill(ahead, -torch.inf).softmax(-1)
            mixed = torch.einsum("hgtn,nhd->thgd", weights, v).flatten(1, 2)
            found[first : first + new], first = mixed * value_scale, first + new
        return found

    def assert_right(self):
        self.load()
        right, tolerance = self.right(), max(3 * torch.finfo(self.q.dtype).eps, 2e-5)
        for attention in (op.step_attention, step_attention_twin):
            self.run(attention)
            torch.testing.assert_close(self.out.double(), right, atol=tolerance, rtol=0)
        self.guards.check()


@pytest.mark.parametrize(
    ("rows", "shape", "programs", "page_size", "dtype", "joins"),
    [
        (MIXED, (4, 2, 64), 2, 1, torch.float32, 0),
        (MIXED, (7, 1, 128), 2, 16, BF16, 0),
        (SHARING, (4, 2, 32), 12, 1, torch.float32, 7),
        (SHARING, (8, 1, 256), 4, 16, torch.float16, 7),
        (UNEQUAL, (2, 2, 64), 24, 4, torch.float32, 1),
        (LATE_PIECE, (4, 1, 64), 12, 1, torch.float32, 20),
        (LONE_PROMPT, (1, 1, 32), 64, 1, torch.float32, 270),
    ],
)
def test_each_token_gets_its_own_attention(rows, shape, programs, page_size, dtype, joins):
    case = Case(rows, tiling_of(shape, programs), page_size, dtype)
    case.assert_right()
    assert case.step.counts[1] == joins


def test_more_parts_than_are_joined_at_a_time():
    tiling = dataclasses.replace(tiling_of((2, 1, 32), 40), keys=16)
    case = Case(Rows((), (672,)), tiling)
    case.cache[0, case.slots[0][600]] = case.q[0, 0]  # the highest score comes late
    case.assert_right()
    assert case.step.joins[0].tolist() == [0, 21]


@pytest.mark.parametrize(("cache", "target"), [(E4M3, "sm_90"), (E4M3, "sm_80"), (E5M2, "sm_80")])
def test_an_fp8_cache(cache, target, monkeypatch):
    if target == "sm_80":  # any chip can take that one's way
        monkeypatch.setattr(op, "chip_of", lambda _: aot.CHIPS[target])
    Case(LATE_PIECE, tiling_of((4, 1, 64), 12), 4, BF16, cache).assert_right()


def test_a_chip_without_e4m3_reads_each_of_its_numbers_exactly(monkeypatch):
    monkeypatch.setattr(op, "chip_of", lambda _: aot.CHIPS["sm_80"])
    case = Case(Rows((), (1,)), tiling_of((1, 1, 256)), 1, BF16, E4M3)
    codes = torch.arange(256).masked_fill(torch.arange(256) % 128 == 127, 0)  # less the NaNs
    case.cache[1].view(torch.uint8)[:] = codes.to(DEVICE)
    case.scales = 1.0, 1.0
    case.load()
    case.run()
    assert torch.equal(case.out.flatten().cpu(), codes.byte().view(E4M3).to(BF16))


def test_a_cache_with_heads_before_slots():
    case = Case(MIXED, tiling_of((4, 2, 64), 2), 8)
    case.load()
    pages = case.cache.unflatten(1, (-1, 8)).transpose(2, 3).contiguous().transpose(2, 3)
    op.step_attention(case.out.fill_(7), case.q, *pages, case.step, *case.scales)
    torch.testing.assert_close(case.out.double(), case.right(), atol=2e-5, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("page_size", "cache"), [(1, None), (64, E4M3)])
def test_full_size_heads_and_long_contexts(shape, page_size, cache):
    lengths, common = (*range(3073, 3093), 1500, 1, 128_000), (3072,) * 19 + (1024, 0, 0)
    rows = Rows(((0, 700), (20_000, 128)), lengths, common, 40)
    Case(rows, tiling_of(shape), page_size, BF16, cache).assert_right()


@pytest.mark.gpu
def test_one_graph_serves_rows_that_grow():
    case = Case(UNEQUAL, tiling_of(SHAPES[0]), 1, BF16)
    case.assert_right()
    case.step.lengths.fill_(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tiles.cut(case.step)
        case.run()
    case.step.lengths.copy_(torch.tensor(case.lengths))
    graph.replay()
    torch.testing.assert_close(case.out.double(), case.right(), atol=0.02, rtol=0)


def random_rows(draw):
    count = draw.choice([0, 1, 9, 40, 40, 300])
    common = [draw.choice([0, 0, 300, draw.randrange(9000)]) for _ in range(count - 1)]
    floors = map(max, [0, *common], [*common, 0])
    lengths = [floor + draw.choice([1, 90, 900, 128_000]) for floor in floors][:count]
    sizes = ([0, 500, 120_000], [1, 15, 128, 2048])
    prompts = [tuple(map(draw.choice, sizes)) for _ in range(draw.randint(not count, 2))]
    return Rows(prompts, lengths, common if draw.random() < 0.6 else ())


@pytest.mark.parametrize("seed", range(16))
def test_tiles_cover_each_key_once_in_even_shares_and_fit_their_buffers(seed):
    draw = random.Random(seed)
    rows, tiling = random_rows(draw), tiling_of(draw.choice(SHAPES), draw.choice([116, 264]))
    order = draw.sample(range(len(rows.lengths)), len(rows.lengths))
    lengths = [
        *map(sum, rows.prompts),
        *(n for _, n in sorted(zip(order, rows.lengths, strict=True))),
    ]
    new = [*(n for _, n in rows.prompts), *[1] * len(order)]
    step = Step.blank(tiling, table_of(rows, order, tiling).to(DEVICE), 1, len(new), sum(new), 1)
    step.lengths[:], step.new[:] = torch.tensor([lengths, new])
    step.first_planned.fill_(len(rows.prompts) if rows.common else NO_PLAN)
    tiles.cut(step)

    sees = [n - count + 1 + i for n, count in zip(lengths, new, strict=True) for i in range(count)]
    ranges, parts = [[] for _ in sees], [[] for _ in sees]
    (made, joins, _), ranked = step.counts.tolist(), step.ranked.tolist()
    assert made <= len(step.tiles)
    own = []
    for first, count, _, start, end, seen, part, by_rank in step.tiles[:made].tolist():
        assert 0 < count <= tiling.tile_rows
        own += [max(end - start, 0)] * (not by_rank)
        for member in range(count):
            token = ranked[first + member] if by_rank else first + member
            parts[token].append(part)
            if start < (last := min(end, seen + member)):
                ranges[token].append((start, last))
    for found, keys in zip(ranges, sees, strict=True):
        starts, ends = zip(*sorted(found), strict=True)
        assert (*starts, keys) == (0, *ends)
    # A causal tile reads half of its row's keys on average, and shares are reckoned on all.
    assert max(own) <= 2 * max(2 * sum(own) / tiling.wave, 2 * tiling.keys) + 16

    joined, first_parts = dict(step.joins[:joins].tolist()), step.first_parts.tolist()
    for token, found in enumerate(parts):
        assert sorted(found) == (list(range(joined[token])) if token in joined else [-1])
    places = [first_parts[token] + part for token, n in joined.items() for part in range(n)]
    assert places == list(range(len(places)))
    assert len(places) <= most_parts(tiling, len(new), sum(new))


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_reads_only_what_is_shared_and_fits_its_buffers(seed):
    draw = random.Random(seed)
    rows = draw.choice([1, 2, 9, 70, plan.MOST_ROWS])
    common = [draw.choice([0, 300, 600, 900, draw.randrange(9000)]) for _ in range(rows - 1)]
    order = draw.sample(range(rows), rows)
    tiling = plan.Tiling(*draw.choice([(32, 8), (7, 1), (2, 2)]), 128, draw.choice([2, 264]))
    table = plan.table(order, plan.shared_spans(common), tiling)
    assert len(table) <= tiling.table_size
    reached = [[0, 0] for _ in order]
    tasks = table[plan.TASKS_AT :].reshape(table[0], plan.TASK_FIELDS).tolist()
    for start, end, source, first, count, part in tasks:
        assert all(n >= end for n in common[order.index(source) : first + count - 1])
        for row in order[first : first + count]:
            assert reached[row] == [start, part] and start < end
            reached[row] = [end, part + 1]
    records = table[plan.ROWS_AT : plan.TASKS_AT].reshape(-1, plan.ROW_FIELDS)
    assert reached == records[:rows, :2].tolist()
    assert records[:, 1].sum() <= tiling.most_parts(rows)


def launches(target, shape, cache=None, rows=MIXED):
    chip = aot.CHIPS[target]
    case = Case(rows, tiling_of(shape, chip=chip), 1, BF16, cache, "cpu")
    with mock.patch.object(op, "chip_of", lambda _: chip):
        return aot.capture(lambda: (case.load(), case.run()))


# Each target, each size of block and each way to read FP8, with the KiB that a program may have.
COMPILED = {
    ("sm_80", SHAPES[1], E4M3): 163 / 2,
    ("sm_89", SHAPES[0], None): 99 / 2,
    ("sm_89", SHAPES[3], E4M3): 99,
    ("sm_90", SHAPES[0], None): 226 / 2,
    ("sm_100", SHAPES[2], None): 226 / 2,
}


def compiled_sizes():
    sizes = {
        key: [one.compile(key[0]).metadata.shared for one in launches(*key)] for key in COMPILED
    }
    steps = (launches("sm_90", SHAPES[0], None, rows) for rows in (MIXED, SHARING, Rows((), (16,))))
    return sizes, {launch.variant("sm_90") for step in steps for launch in step}


def test_four_kernels_compile_for_each_card_and_serve_every_step():
    sizes, variants = aot.without_interpreter(compiled_sizes)
    for key, kib in COMPILED.items():
        assert len(sizes[key]) == 4 and max(sizes[key]) <= kib * 1024, (key, sizes[key])
    assert len(variants) == 4
