"""Counts the work in a compiled NVIDIA kernel, from its machine code (SASS)."""

import functools
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from triton import knobs

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
_BITS = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "64": 64, "128": 128, "256": 256}


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    operands: str

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def bits(self) -> int:
        """How much one thread moves, if this is a load or a store."""
        return next((_BITS[part] for part in self.opcode.split(".") if part in _BITS), 32)

    @property
    def branch_target(self) -> int | None:
        return int(self.operands.split()[-1], 16) if self.name == "BRA" else None


@dataclass(frozen=True)
class Counts:
    """Warp-level instructions. Global loads and stores are keyed by their width in bits."""

    instructions: float
    loads: dict[int, float]
    stores: dict[int, float]
    registers: int
    spill_bytes: int

    def per(self, units: float) -> "Counts":
        return Counts(
            self.instructions / units,
            {bits: count / units for bits, count in self.loads.items()},
            {bits: count / units for bits, count in self.stores.items()},
            self.registers,
            self.spill_bytes,
        )


@dataclass(frozen=True)
class Listing:
    instructions: list[Instruction]
    registers: int
    spill_bytes: int

    @property
    def loops(self) -> list[range]:
        """The addresses that each backward branch repeats, in order of their start."""
        spans = [
            range(each.branch_target, each.address + 1)
            for each in self.instructions
            if each.branch_target is not None and each.branch_target <= each.address
        ]
        return sorted(spans, key=lambda span: (span.start, -span.stop))

    def count(self, warps: float = 1, trips: Sequence[float] = ()) -> Counts:
        """What `warps` warps issue, if each of `loops` runs its entry of `trips` times.

        A predicated instruction counts, since it takes an issue slot either way. So does one
        that a forward branch may skip, which makes the count an upper bound for such code.
        """
        loops = self.loops
        if len(trips) != len(loops):
            raise ValueError(f"the kernel has {len(loops)} loops, but {len(trips)} trip counts")
        total = 0.0
        accesses: dict[str, dict[int, float]] = {"LDG": defaultdict(int), "STG": defaultdict(int)}
        for each in self.instructions:
            runs = warps
            for loop, times in zip(loops, trips, strict=True):
                if each.address in loop:
                    runs *= times
            total += runs
            # LDGSTS is the asynchronous load from global into shared memory.
            kind = "LDG" if each.name == "LDGSTS" else each.name
            if kind in accesses:
                accesses[kind][each.bits] += runs
        loads, stores = (dict(sorted(accesses[kind].items())) for kind in ("LDG", "STG"))
        return Counts(total, loads, stores, self.registers, self.spill_bytes)


@functools.cache
def disassemble(cubin: bytes) -> Listing:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        return parse(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def parse(dump: str) -> Listing:
    usage = re.search(r"REG:(\d+) STACK:(\d+)", dump)
    if usage is None:
        raise ValueError("cuobjdump printed no resource usage")
    found = (Instruction(int(at, 16), *rest) for at, *rest in _INSTRUCTION.findall(dump))
    # A kernel ends with a branch to itself and with padding, and runs neither.
    live = [each for each in found if each.name != "NOP" and each.branch_target != each.address]
    return Listing(live, registers=int(usage[1]), spill_bytes=int(usage[2]))
