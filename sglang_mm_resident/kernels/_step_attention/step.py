"""What the device holds of a step, in buffers whose addresses a graph can keep."""

import dataclasses
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from sglang_mm_resident.kernels._backend import uses_triton
from sglang_mm_resident.kernels._step_attention.plan import MOST_ROWS, Tiling

NO_PLAN = 2**30  # as the first planned row
# A tile is some tokens' queries over a range of one row's keys. Its fields: first token, tokens,
# row, start, end, keys that the first token sees, which of its tokens' parts it leaves (-1 for
# their whole output), and whether "first token" is a rank in the plan.
TILE_FIELDS = 8
_BLOCK = 2048


@dataclass(frozen=True)
class Step:
    """Row i ends in `new[i]` of the step's tokens, and has `lengths[i]` keys with them.

    A row of no tokens is padding. The rows from `first_planned` on are those of `plan`, a table of
    shared prefixes, and have one token each.
    """

    tiling: Tiling
    page_size: int
    most_rows: int
    lengths: torch.Tensor
    new: torch.Tensor
    pages: torch.Tensor
    first_planned: torch.Tensor
    plan: torch.Tensor
    # `cut` works out the rest.
    counts: torch.Tensor  # of tiles, of tokens to join, and of all tokens
    tiles: torch.Tensor
    ranked: torch.Tensor  # the plan's tokens, by rank
    first_parts: torch.Tensor  # of each token
    joins: torch.Tensor  # a token, and how many parts it has

    @classmethod
    def blank(
        cls, tiling: Tiling, plan: torch.Tensor, page_size: int, rows: int, tokens: int, keys: int
    ) -> "Step":
        """Room for that many rows, tokens in all, and keys in a row."""

        def ints(*shape: int) -> torch.Tensor:
            return plan.new_empty(shape)

        described = ints(rows), ints(rows), ints(rows, triton.cdiv(keys, page_size)), ints(1), plan
        tiles = ints(most_tiles(tiling, rows, tokens), TILE_FIELDS)
        cut = ints(3), tiles, ints(MOST_ROWS), ints(tokens), ints(tokens, 2)
        return cls(tiling, page_size, rows, *described, *cut)

    def holds(self, rows: int, tokens: int) -> bool:
        return rows <= self.most_rows and tokens <= len(self.first_parts)

    def first(self, rows: int) -> "Step":
        fields = {name: getattr(self, name)[:rows] for name in ("lengths", "new", "pages")}
        return dataclasses.replace(self, **fields)

    def load(
        self,
        key_slots: torch.Tensor,
        requests: torch.Tensor,
        lengths: torch.Tensor,
        new: torch.Tensor | None = None,
        first_planned: int = NO_PLAN,
    ) -> None:
        """Row i's keys are in the slots `key_slots[requests[i]]`. Without `new`, each has a token.

        They are copied, since a scheduler rewrites its table while the step runs.
        """
        if uses_triton(lengths):
            ours = self.lengths, self.new, self.pages, self.first_planned
            strides = self.pages.stride(0), key_slots.stride(0)
            load_kernel[(len(self.lengths),)](
                *ours, key_slots, requests, lengths, new, first_planned, *strides, self.page_size
            )
            return
        self.lengths[:], self.new[:] = lengths, 1 if new is None else new
        self.first_planned.fill_(first_planned)
        slots = key_slots[requests, : int(lengths.max()) : self.page_size]
        self.pages[:, : slots.shape[1]] = slots // self.page_size


def most_tiles(tiling: Tiling, rows: int, tokens: int) -> int:
    """A row's tiles of tokens, a wave more from splitting them, and the plan's tasks."""
    rows = min(rows, tokens)
    return rows + tokens // tiling.tile_rows + tiling.wave + tiling.most_parts(min(rows, MOST_ROWS))


def most_parts(tiling: Tiling, rows: int, tokens: int) -> int:
    """Of a wave of split tiles, of the plan's tasks, and of its rows' tails."""
    planned = min(rows, tokens, MOST_ROWS)
    return tiling.wave * min(tiling.tile_rows, tokens) + tiling.most_parts(planned) + planned


@triton.jit(
    do_not_specialize=["first_planned", "page_stride", "slot_stride"],
    do_not_specialize_on_alignment=["requests", "given_lengths", "given_new"],
)
def load_kernel(  # type: ignore[no-untyped-def]
    lengths, new, pages, planned_from, key_slots, requests, given_lengths, given_new,
    first_planned, page_stride, slot_stride, PAGE: tl.constexpr, BLOCK: tl.constexpr = _BLOCK,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(given_lengths + row).to(tl.int32)
    tl.store(lengths + row, length)
    tl.store(new + row, 1 if given_new is None else tl.load(given_new + row))
    tl.store(planned_from, first_planned, row == 0)
    key_slots += tl.load(requests + row).to(tl.int64) * slot_stride
    for first in range(0, tl.cdiv(length, PAGE), BLOCK):
        page = first + tl.arange(0, BLOCK)
        live = page * PAGE < length
        slot = tl.load(key_slots + page * PAGE, live, 0)
        tl.store(pages + row * page_stride + page, slot // PAGE, live)
