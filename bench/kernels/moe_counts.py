"""Static figures of a SiLU-multiply + FP8 launch: its token loop, and its longest serial path."""

import math
from dataclasses import dataclass, replace

from . import aot, sass
from .moe_contenders import OURS, SGLANG, Shape


@dataclass(frozen=True)
class Schedule:
    """How a launch splits the work. A trip of a program's loop takes one tile of one token."""

    name: str
    shape: Shape
    launch: aot.Launch

    @property
    def tile_elements(self) -> float:
        """The mean over a row's tiles, so that masked lanes count as waste."""
        across = self.launch.grid[0]
        # vLLM's grid has a single axis, for experts and tiles.
        tiles = across if len(self.launch.grid) > 1 else across // self.shape.experts
        return self.shape.hidden / tiles

    def longest_trips(self, counts: list[int]) -> int:
        if self.name.startswith(OURS):
            return math.ceil(sum(counts) / self.launch.grid[1])
        programs_an_expert = self.launch.grid[1] if self.name == SGLANG else 1
        return math.ceil(max(counts) / programs_an_expert)

    def longest_path(self, counts: list[int]) -> float:
        """The most elements that any one program takes in turn."""
        return self.longest_trips(counts) * self.tile_elements


@dataclass(frozen=True)
class Loop:
    per_element: float
    outside: int
    load_bits: int
    prefetches: bool
    registers: int
    spill_bytes: int


def token_loop(schedule: Schedule, target: str) -> Loop:
    """`per_element` is thread instructions in the loop, for each output element."""
    compiled = schedule.launch.compile(target)
    listing = sass.disassemble(compiled.asm["cubin"])
    span = max(listing.loops, key=len)
    body = [each for each in listing.instructions if each.address in span]
    one_trip = replace(listing, instructions=body).count(trips=[1])
    threads = 32 * compiled.metadata.num_warps
    return Loop(
        per_element=one_trip.instructions * threads / schedule.tile_elements,
        outside=len(listing.instructions) - len(body),
        load_bits=min(one_trip.loads),
        prefetches=any(each.name == "LDGSTS" for each in body),
        registers=listing.registers,
        spill_bytes=listing.spill_bytes,
    )
